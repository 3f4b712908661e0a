"""Works out how a text file is written: encoding, separator, decimal mark, header row and where the points start."""

from __future__ import annotations

import codecs
import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from stratformer.errors import InputError
from stratformer.io.columns import coordinate_names, mentions_axis

Line = tuple[int, str]

# A row may also start with a spreadsheet's error value, such as #DIV/0!, and is then no comment.
COMMENT = re.compile(r"//|%|```|#(?!N/A|[A-Z/0]+[!?][\s,;|])")
MISSING = frozenset(
    {"", "na", "n/a", "#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!", "null", "none", "-"}
)
_SEPARATORS = ("\t", ";", "|", ",", " ")  # " " stands for any run of blanks
_PLAIN = re.compile(r"[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|nan|inf|infinity)", re.IGNORECASE)
_SPACED_GROUPS = "[ '\u2019\u00a0\u202f]"
_GROUPED = {
    ".": re.compile(rf"[+-]?[1-9][0-9]{{0,2}}((,|{_SPACED_GROUPS})[0-9]{{3}})+(\.[0-9]*)?"),
    ",": re.compile(rf"[+-]?[1-9][0-9]{{0,2}}((\.|{_SPACED_GROUPS})[0-9]{{3}})+(,[0-9]*)?"),
}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass(frozen=True)
class Layout:
    separator: str
    decimal: str = "."
    width: int = 0  # cells in a row
    header: tuple[str, ...] | None = None
    first_line: int = 0  # the number of the first line with a point

    def cells(self, line: str) -> list[str]:
        if '"' in line:
            line = re.sub(r"\s+", " ", line.strip()) if self.separator == " " else line
            try:
                cells = next(csv.reader([line], delimiter=self.separator, skipinitialspace=True))
            except csv.Error:
                cells = [line]
        else:
            line = re.split(r"\s(?:#|//)(?:\s|$)", line, maxsplit=1)[0]
            cells = re.findall("[\\S\u00a0\u202f]+", line) if self.separator == " " else line.split(self.separator)
        return [cell.strip() for cell in cells]

    def filled_cells(self, line: str) -> list[str]:
        """Without the empty cells that a separator at the end of the line adds."""
        cells = self.cells(line)
        while cells and not cells[-1]:
            cells.pop()
        return cells

    def number(self, cell: str) -> str | None:
        """The cell as Python writes numbers, or None if it is not one."""
        cell = cell.replace("\u2212", "-")
        if " " in cell and self.separator == ",":  # more likely two halves of numbers with decimal commas
            return None
        if _GROUPED[self.decimal].fullmatch(cell):
            cell = re.sub(f"[^0-9+{self.decimal}-]", "", cell)
        if self.decimal == ",":
            cell = "" if "." in cell else cell.replace(",", ".")
        return cell if _PLAIN.fullmatch(cell) else None

    def count_numbers(self, line: str) -> int:
        return sum(self.number(cell) is not None for cell in self.cells(line))


def text_lines(path: Path) -> Iterator[Line]:
    """The numbered lines that hold more than blanks and separators."""
    with path.open(encoding=_encoding(path), errors="replace") as stream:
        for number, line in enumerate(stream, 1):
            if line.strip(' \t\n,;|"\x1a\ufeff\u00a0'):
                yield number, line.strip(" \n\x1a\ufeff")


def _encoding(path: Path) -> str:
    with path.open("rb") as stream:
        head = stream.read(1 << 20)
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    if b"\0" in head:
        for start, encoding in ((1, "utf-16-le"), (0, "utf-16-be")):
            if head[start::2].count(0) > 0.45 * len(head) > 9 * head[1 - start :: 2].count(0):
                return encoding
        raise InputError("it holds binary data, not text. Is its extension right?")
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8"


def detect_layout(sample: Sequence[Line]) -> Layout:
    """The layout of a file, from its first lines. Its `width` is 0 if they hold no point."""
    content = [line for line in sample if not COMMENT.match(line[1])]
    layout = _detect_marks([text for _, text in content[:20] + content[20:][-100:]])
    rows = [line for line in content if layout.count_numbers(line[1]) >= 3]
    header = _find_header(sample, layout)
    if header is not None:
        number, names = header
        rows = [line for line in content if line[0] > number and layout.count_numbers(line[1])]
        layout = replace(layout, header=names, width=len(names), first_line=rows[0][0] if rows else sample[-1][0] + 1)
    elif rows:
        layout = _without_header(content, rows, layout)
    cells = [layout.filled_cells(text) for _, text in rows]
    _check_commas(cells, layout)
    _check_points(cells, layout)
    return layout


def _detect_marks(lines: Sequence[str]) -> Layout:
    """The separator and decimal mark that give the most points, then the fewest words, then the most regular rows."""

    def merit(layout: Layout) -> tuple[int, ...]:
        rows = [layout.filled_cells(line) for line in lines]
        numbers = [sum(layout.number(cell) is not None for cell in cells) for cells in rows]
        empty = sum(cell.lower() in MISSING for cells in rows for cell in cells)
        words = sum(map(len, rows)) - sum(numbers) - empty
        alike = max(Counter(len(layout.cells(line)) for line in lines).values(), default=0)
        grouped = sum(bool(_GROUPED[layout.decimal].fullmatch(cell)) for cells in rows for cell in cells)
        return sum(count >= 3 for count in numbers), -words, alike, -empty, -grouped

    return max((Layout(separator, decimal) for separator in _SEPARATORS for decimal in ".,"), key=merit)


def _find_header(sample: Sequence[Line], layout: Layout) -> tuple[int, tuple[str, ...]] | None:
    """The last line before the points that names x, y and z. It may be a comment, or use another separator."""
    found = None
    for index, (number, text) in enumerate(sample):
        if not COMMENT.match(text) and _is_point(text, layout):
            break
        bare = re.sub(r"^(#|//|%)*\s*((columns|fields)\s*:\s*)?", "", text, flags=re.IGNORECASE)
        for separator in dict.fromkeys((layout.separator, *_SEPARATORS)):
            joined = re.sub(r"\s+(?=[(\[])", "_", bare) if separator == " " else bare  # "X (m)" is one name
            names = Layout(separator).filled_cells(joined)
            if coordinate_names(names) and _heads_rows(names, text, sample[index + 1 :], layout):
                found = number, tuple(name or f"column_{column + 1}" for column, name in enumerate(names))
                break
    return found


def _is_point(text: str, layout: Layout) -> bool:
    """Mostly numbers; a title may hold some too."""
    numbers = layout.count_numbers(text)
    return numbers >= 3 and 3 * numbers > 2 * len(layout.filled_cells(text))


def _heads_rows(names: Sequence[str], text: str, following: Sequence[Line], layout: Layout) -> bool:
    """A comment or title may mention x, y and z in passing; it counts only with a name for each column."""
    widths = (len(layout.filled_cells(row)) for _, row in following if layout.count_numbers(row) >= 3)
    starts_like_header = not COMMENT.match(text) and mentions_axis(names[:1])
    return starts_like_header or len(names) == next(widths, len(names)) or _has_empty_end(names, following, layout)


def _has_empty_end(names: Sequence[str], following: Sequence[Line], layout: Layout) -> bool:
    return any(len(layout.cells(row)) == len(names) and layout.count_numbers(row) >= 3 for _, row in following[:5])


def _without_header(content: Sequence[Line], rows: Sequence[Line], layout: Layout) -> Layout:
    """Everything before the first row of the usual form is a title, unless it could be a damaged point or a header."""
    forms = [(len(layout.filled_cells(text)), layout.number(layout.cells(text)[0]) is None) for _, text in rows]
    usual = Counter(reversed(forms)).most_common(1)[0][0]
    first_line, width = rows[forms.index(usual)][0], usual[0]
    titles = [line for line in content if line[0] < first_line]
    for number, text in titles:
        if 2 * layout.count_numbers(text) > len(layout.filled_cells(text)) > 1:
            raise InputError(
                f"line {number}, {text[:80]!r}, is not like the rows of {width} values that follow it. "
                "Correct it, or start it with # if it is not a point."
            )
    names = layout.filled_cells(titles[-1][1]) if titles else []
    is_header = len(names) == width and (mentions_axis(names) or (layout.separator != " " and width > 3))
    return replace(layout, width=width, first_line=first_line, header=tuple(names) if is_header else None)


def _check_commas(cells: Sequence[list[str]], layout: Layout) -> None:
    """Refuses a file in which every comma could as well set off thousands."""
    numbers = [cell for row in cells for cell in row if layout.number(cell)]
    marked = [cell for cell in numbers if "," in cell]
    if not marked or any("." in cell for cell in numbers):
        return
    fixed_decimals = layout.separator != "," and all("," in cell for row in cells for cell in row[:3])
    if not fixed_decimals and all(re.fullmatch(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}", cell) for cell in marked):
        raise InputError(
            f"the comma in {marked[0]!r} may mark decimals or thousands. Save the file with decimal points and "
            "without thousands separators."
        )


def _check_points(cells: Sequence[list[str]], layout: Layout) -> None:
    """A stray comma must not turn the decimal points of the other rows into thousands separators."""
    if layout.decimal != ",":
        return
    doubtful = [cell for row in cells for cell in row if re.fullmatch(r"[+-]?[0-9]{1,3}\.[0-9]{3}", cell)]
    clear = sum(any("," in cell or cell.count(".") > 1 for cell in row) for row in cells)
    if doubtful and 2 * clear <= len(cells):
        raise InputError(
            f"the point in {doubtful[0]!r} may mark decimals or thousands, as other rows have decimal commas. "
            "Save the file with decimal points throughout."
        )
