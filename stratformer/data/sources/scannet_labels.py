"""The two label sets of ScanNet, and the table that leads from an annotator's words to their ids."""

import csv
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from stratformer.data.classes import ClassMap
from stratformer.data.sources.files import expand
from stratformer.errors import InputError

LABEL_TABLE = "scannetv2-labels.combined.tsv"
UNLABELLED = 0

_NYU40_NAMES = {
    1: "wall", 2: "floor", 3: "cabinet", 4: "bed", 5: "chair", 6: "sofa", 7: "table", 8: "door", 9: "window",
    10: "bookshelf", 11: "picture", 12: "counter", 14: "desk", 16: "curtain", 24: "refrigerator",
    28: "shower curtain", 33: "toilet", 34: "sink", 36: "bathtub", 39: "otherfurniture",
}  # fmt: skip
_IDS_OF_200 = """
    1-11 13-19 21-24 26-29 31-36 38-42 44-52 54-59 62-80 82 84 86-90 93 95-107 110 112 115-116 118 120-122 125 128
    130-132 134 136 138-141 145 148 154-157 159 161 163 165-166 168-170 177 180 185 188 191 193 195 202 208 213-214
    221 229-230 232-233 242 250 261 264 276 283 286 300 304 312 323 325 331 342 356 370 392 395 399 408 417 488 540
    562 570 572 581 609 748 776 1156 1163-1176 1178-1191
"""


@dataclass(frozen=True)
class LabelSet:
    """The ids that a benchmark scores.

    Attributes:
        column: the column of the label table that holds them.
        ids: in training order.
        stuff: those of wall and floor, which have no instances.
    """

    column: str
    ids: tuple[int, ...]
    stuff: tuple[int, ...]

    def class_map(self, table: Path | None) -> ClassMap:
        """The 200 classes take their names from the label table; without it they are called `id 1` and so on."""
        names = _NYU40_NAMES if self.column == "nyu40id" else {}
        if not names and table is not None and table.is_file():
            names = {code: row["category"] for code, row in reversed(self._rows(table))}
        uses = Counter(names.get(code) for code in self.ids)
        classes = []
        for code in self.ids:
            name = names.get(code)
            unique = name if name and uses[name] == 1 else f"{name or 'id'} {code}"
            classes.append({"name": unique, "codes": code, "thing": code not in self.stuff})
        return ClassMap.from_dict({"classes": classes, "ignore": [UNLABELLED]})

    def id_of_words(self, table: Path) -> dict[str, int]:
        """The id of each annotation in its first row, or `UNLABELLED` if that is not scored."""
        scored, rows = set(self.ids), reversed(self._rows(table))
        return {row["raw_category"]: code if code in scored else UNLABELLED for code, row in rows}

    def _rows(self, table: Path) -> list[tuple[int, dict[str, str]]]:
        # A carriage return may also stand inside a line, where csv would take it for the line's end.
        lines = table.read_bytes().decode("utf-8-sig", errors="replace").replace("\r", "").split("\n")
        rows = csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE, restval="")
        if not {self.column, "raw_category", "category"} <= set(rows.fieldnames or ()):
            raise InputError(f"{table} lacks one of the columns raw_category, category and {self.column}.")
        try:
            return [(int(row[self.column] or UNLABELLED), row) for row in rows]
        except ValueError as error:
            raise InputError(f"{table}, line {rows.line_num}: its {self.column} is not a whole number.") from error


LABEL_SETS = {
    20: LabelSet("nyu40id", tuple(_NYU40_NAMES), stuff=(1, 2)),
    200: LabelSet("id", expand(_IDS_OF_200), stuff=(1, 3)),
}
