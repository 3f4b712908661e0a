"""Text files (.xyz, .pts, .csv, .txt, .asc, .tsv) as people save them. They are read whole."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO

import numpy as np

from stratformer.errors import InputError
from stratformer.io import records
from stratformer.io.columns import HOW_TO_NAME, Columns, coordinate_names, given_names, guess_names
from stratformer.io.reader import CloudReader, MemoryReader, truncated
from stratformer.io.text_layout import COMMENT, MISSING, Line, detect_layout, text_lines
from stratformer.structures.cloud import CHANNELS, PointCloud, field_key

_SAMPLE_LINES = 1000
_ALWAYS_NUMERIC = (*CHANNELS, "intensity", "nx", "ny", "nz")
_COUNT_LINE = re.compile(r'"?([0-9]{1,18})"?[\s,;]*')


class TextReader(MemoryReader):
    def __init__(self, path: Path, columns: Columns = None) -> None:
        super().__init__(path)
        self.layout = detect_layout(list(islice(text_lines(path), _SAMPLE_LINES)))
        names = given_names(columns) or self.layout.header
        if not self.layout.width:
            raise InputError("no line at its start holds three numbers. Points need x, y and z, one point a line.")
        if names is not None:
            self._check_names(names)
        table = self._read_table()
        if names is None:
            self._check_decimal_commas(table)
            names = guess_names(table, path)
        self._xyz_names = coordinate_names(names) or ()
        for index, name in enumerate(names):
            if table[index].dtype.kind == "U" and (name in self._xyz_names or field_key(name) in _ALWAYS_NUMERIC):
                self._refuse_text(index, name)
        self._hold_columns(dict(zip(names, table, strict=True)))

    def _check_names(self, names: Sequence[str]) -> None:
        records.check_unique(names)
        if coordinate_names(names) is None:
            raise InputError(f"its header, {', '.join(names)}, does not show which are x, y and z. {HOW_TO_NAME}")
        if len(names) != self.layout.width:
            raise InputError(f"{len(names)} column names were given, but its rows have {self.layout.width} values.")

    def _check_decimal_commas(self, table: Sequence[np.ndarray]) -> None:
        whole = all(column.dtype.kind == "i" for column in table)
        if self.layout.separator == "," and whole and len(table) >= 6 and min(c.min() for c in table[1:6:2]) >= 0:
            raise InputError(f"it holds only whole numbers and commas, which may be decimal commas. {HOW_TO_NAME}")

    def _refuse_text(self, index: int, name: str) -> None:
        for number, line in self._point_lines():
            cell = self._row(number, line)[index]
            if self.layout.number(cell) is None and cell.lower() not in MISSING:
                advice = "Correct it." if self.layout.header else f"Correct it. {HOW_TO_NAME}"
                raise InputError(f"line {number} has {cell[:40]!r} for {name}, which is not a number. {advice}")

    def _point_lines(self) -> Iterator[Line]:
        """The lines with points. Lone whole numbers, before the points or between the scans of a .pts, are counts."""
        layout, promised, held = self.layout, None, 0
        is_pts = self.path.suffix.lower() == ".pts"
        for number, line in text_lines(self.path):
            if COMMENT.match(line):
                continue
            if len(line) < 32 and (is_pts or number < layout.first_line) and (count := _COUNT_LINE.fullmatch(line)):
                promised = (promised or 0) + int(count[1])
            elif number >= layout.first_line and not (line[0] not in "-0123456789" and self._repeats_header(line)):
                held += 1
                yield number, line
        if promised is not None and promised != held:
            raise truncated(f"{promised:,} points", f"{held:,}")

    def _repeats_header(self, line: str) -> bool:
        return tuple(self.layout.filled_cells(line)) == self.layout.header

    def _read_table(self) -> list[np.ndarray]:
        """One array per column: integers if all its values are whole, else floats, else text."""
        parts: list[list[np.ndarray]] = [[] for _ in range(self.layout.width)]
        lines = self._point_lines()
        while batch := list(islice(lines, records.BATCH_LINES)):
            for column, values in zip(parts, self._parse_plain(batch) or self._parse_any(batch), strict=True):
                column.append(values)
        table = []
        for index, column in enumerate(parts):
            if len({values.dtype.kind == "U" for values in column}) > 1:  # text in some batches only
                column = [np.array([self._row(*line)[index] for line in self._point_lines()])]
            table.append(np.concatenate(column) if column else np.empty(0))
            parts[index] = []
        return table

    def _parse_plain(self, batch: Sequence[Line]) -> list[np.ndarray] | None:
        """The fast way, for rows of nothing but plain numbers."""
        layout, lines = self.layout, [line for _, line in batch]
        if layout.decimal == ",":
            if layout.separator == "," or any("." in line for line in lines):
                return None
            lines = [line.replace(",", ".") for line in lines]
        try:
            values = np.loadtxt(lines, delimiter=layout.separator.strip(" ") or None, comments=None, ndmin=2)
        except ValueError:
            return None
        exact = not (abs(values[np.isfinite(values)]) >= 2**53).any()
        return list(map(_narrowest, values.T)) if values.shape == (len(batch), layout.width) and exact else None

    def _parse_any(self, batch: Sequence[Line]) -> list[np.ndarray]:
        columns = []
        for cells in zip(*(self._row(*line) for line in batch), strict=True):
            numbers = ["nan" if cell.lower() in MISSING else self.layout.number(cell) for cell in cells]
            columns.append(np.array(cells) if None in numbers else _numbers([number or "" for number in numbers]))
        return columns

    def _row(self, number: int, line: str) -> list[str]:
        cells, width = self.layout.cells(line), self.layout.width
        if len(cells) < width or any(cells[width:]):
            hint = "Is the file truncated?" if len(cells) < width else "Are there decimal commas, or too few names?"
            raise InputError(
                f"line {number}, {line[:80]!r}, has {len(cells)} values where {width} are expected. {hint} "
                "Correct the line, or start it with # if it is not a point."
            )
        return cells[:width]


def _numbers(words: Sequence[str]) -> np.ndarray:
    if any(len(word) > 15 for word in words):  # time stamps in nanoseconds exceed a float's digits
        for dtype in (np.int64, np.uint64):
            try:
                return np.array([int(word) for word in words], dtype)
            except (ValueError, OverflowError):
                pass
    return _narrowest(np.array([float(word) for word in words]))


def _narrowest(values: np.ndarray) -> np.ndarray:
    dtype = next((dtype for dtype in (np.int32, np.int64) if records.fits(values, dtype)), np.float64)
    return values.astype(dtype)


def write_text(stream: BinaryIO, source: CloudReader, chunks: Iterator[PointCloud], suffix: str) -> None:
    """Writes UTF-8 with decimal points, and a header row unless the columns are those that the extension implies."""
    template = source if isinstance(source, TextReader) else None
    separator = {".csv": ",", ".tsv": "\t"}.get(suffix, " ")
    if template and template.path.suffix.lower() == suffix:
        separator = template.layout.separator
    tables = (_text_columns(chunk, template._xyz_names if template else "xyz") for chunk in chunks)
    first = next(tables)
    implied = (suffix, *list(first)[3:]) in ((".xyz",), (".pts",), (".pts", "intensity"))
    if suffix == ".pts":
        stream.write(f"{source.num_points}\n".encode())
    if not implied or not source.num_points or (template and template.layout.header):
        names = [name if re.fullmatch(r"[\w.:-]+", name) else records.quoted(name) for name in first]
        stream.write(f"{'//' if suffix == '.pts' else ''}{separator.join(names)}\n".encode("utf-8", "replace"))
    for columns in chain([first], tables):
        stream.writelines(records.format_rows(columns, separator))


def _text_columns(chunk: PointCloud, xyz_names: Sequence[str]) -> dict[str, np.ndarray]:
    fields = records.single_columns(records.with_colour_channels(chunk))
    return records.coordinate_columns(chunk, np.dtype(np.float64), xyz_names) | fields
