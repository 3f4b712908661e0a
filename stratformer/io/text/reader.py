"""Reads text in blocks. Opening a file checks all its rows and finds the type of each column."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

import numpy as np

from stratformer.errors import InputError
from stratformer.io import records
from stratformer.io.columns import HOW_TO_NAME, Columns, coordinate_names, counts_rows, given_names, guess_names
from stratformer.io.lines import Line, regrouped
from stratformer.io.reader import CloudReader, truncated
from stratformer.io.source import SourceFile
from stratformer.io.text.cells import MISSING
from stratformer.io.text.decoding import content, encoding_of, row_blocks
from stratformer.io.text.layout import detect_layout
from stratformer.structures.cloud import CHANNELS, PointCloud, field_key

_SAMPLE_LINES, _SAMPLE_CHARACTERS = 1000, 1 << 18
_ALWAYS_NUMERIC = (*CHANNELS, "intensity", "nx", "ny", "nz")
_COUNT_LINE = re.compile(r'"?([0-9]{1,18})"?[\s,;]*')
_LONGEST_COUNT_LINE = 32
_NUMBER_STARTS = frozenset("-0123456789")
_NOT_IN_NUMBERS = re.compile(r"[^0-9eE.+-]")
_LONGEST_FIXED_TEXT = 64  # NumPy pads every cell to the longest
_GUESSED_COLUMNS = 10
_TOTAL = re.compile(r"\b(total|sum|summe|somme)\b", re.IGNORECASE)
_CHANCE_SUM_ROWS = 20  # among so few, a real point may be the sum of the others, as a cube's far corner


class TextReader(CloudReader):
    def __init__(self, file: SourceFile, columns: Columns = None) -> None:
        super().__init__(file)
        self.encoding, given = encoding_of(file), given_names(columns)
        self._is_pts, self.was_named = self.path.suffix.lower() == ".pts", given is not None
        sample = self._sample()
        layout = self.layout = detect_layout(sample, given)
        if not layout.width:
            raise InputError("no line at its start holds three numbers. Points need x, y and z, one point a line.")
        records.check_field_count(layout.width)
        others = (line for line in sample if line[0] != layout.header_line and self.count_in(*line) is None)
        self.comments = [text for number, text in others if number < layout.first_line or layout.is_comment(text)]
        names = given or layout.header
        if names is not None:
            self._check_names(names)
        typical = self._find_types()
        if names is None:
            self._check_decimal_commas(typical)
            names = guess_names(typical, self.path)
        self.names = tuple(names)
        self.xyz_names = self._xyz_names = coordinate_names(names) or ()
        for index in sorted(self._texts):
            if names[index] in self.xyz_names or field_key(names[index]) in _ALWAYS_NUMERIC:
                self._refuse_text(index, names[index])

    def _sample(self) -> list[Line]:
        sample: list[Line] = []
        characters = 0
        for first, lines in row_blocks(self.file, self.encoding):
            for number, line in enumerate(lines, first):
                if "\0" in line:
                    raise InputError("it holds binary data, not text. Is its extension right?")
                if text := content(line):
                    sample.append((number, text))
                    characters += len(text)
                if len(sample) == _SAMPLE_LINES or (characters > _SAMPLE_CHARACTERS and len(sample) > 5):
                    return sample
        return sample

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
        for number, line in (line for batch in self._batches() for line in batch):
            cell = self._row(number, line)[index]
            if self.layout.number(cell) is None and cell.lower() not in MISSING:
                advice = "Correct it." if self.layout.header else f"Correct it. {HOW_TO_NAME}"
                raise InputError(f"line {number} has {cell[:40]!r} for {name}, which is not a number. {advice}")

    def blocks(self) -> Iterator[tuple[int, list[str], list[int]]]:
        """All lines as typed: the number of a block's first line, its lines, and which of them are points."""
        promised, held = None, 0
        shortest = _LONGEST_COUNT_LINE if self._is_pts else 0
        for first, lines in row_blocks(self.file, self.encoding):
            points, start = [], self.layout.first_line - first
            for index, line in enumerate(lines):
                if index >= start and line[:1] in _NUMBER_STARTS and len(line) > shortest:
                    points.append(index)
                elif not (text := content(line)) or self.layout.is_comment(text):
                    continue
                elif (count := self.count_in(first + index, text)) is not None:
                    promised = (promised or 0) + count
                elif index >= start and not self.repeats_header(text):
                    points.append(index)
            held += len(points)
            yield first, lines, points
        if promised is not None and promised != held:
            raise truncated(f"{promised:,} points", f"{held:,}")

    def count_in(self, number: int, text: str) -> int | None:
        """Lone whole numbers, before the points or between the scans of a .pts, are counts."""
        may_count = len(text) < _LONGEST_COUNT_LINE and (self._is_pts or number < self.layout.first_line)
        return int(count[1]) if may_count and (count := _COUNT_LINE.fullmatch(text)) else None

    def repeats_header(self, text: str) -> bool:
        header = self.layout.header
        if header is None or text[0] in _NUMBER_STARTS or header[-1].replace('"', '""') not in text:
            return False
        return tuple(name or f"column_{at + 1}" for at, name in enumerate(self.layout.filled_cells(text))) == header

    def _batches(self) -> Iterator[list[Line]]:
        return ([(first + at, lines[at]) for at in points] for first, lines, points in self.blocks() if points)

    def _find_types(self) -> list[np.ndarray]:
        """Integers if all of a column's values are whole, else floats, else text.

        Returns:
            Rows from which to guess what the columns are: the first ones, and the extremes of the others.
        """
        self.num_points, counts, sums = 0, True, np.zeros(3)
        self._texts: set[int] = set()
        last: Line | None = None
        typical = [np.empty(0)] * self.layout.width
        for batch in self._batches():
            table = self._parse(batch, self._texts)
            self._texts |= {index for index, values in enumerate(table) if values.dtype.kind in "UO"}
            table = [np.full(len(batch), "") if at in self._texts else values for at, values in enumerate(table)]
            counts &= counts_rows(table[0]) or (len(batch) < 3 and self.num_points > 0)
            if not self.num_points:
                typical, numbering = table, table[0]
            else:
                guessed = [] if self.layout.header or self.was_named else table[:_GUESSED_COLUMNS]
                rows = [find(values) for values in guessed for find in (np.argmin, np.argmax)]
                for at, values in enumerate(table):
                    typical[at] = values if at in self._texts else np.append(typical[at], values[rows])
            self.num_points += len(batch)
            if not self._texts & set(self.layout.axes) and max(self.layout.axes) < len(table):
                xyz = np.stack([table[axis] for axis in self.layout.axes], axis=1).astype(np.float64)
                with np.errstate(over="ignore", invalid="ignore"):
                    sums += np.nansum(xyz, axis=0)
                    last = batch[-1] if xyz[-1].any() and np.allclose(sums, 2 * xyz[-1], rtol=1e-6, atol=0) else None
        if last and (self.num_points > _CHANCE_SUM_ROWS or _TOTAL.search(last[1])):
            raise InputError(f"line {last[0]} holds the sums of the rows above it, so it is no point. Delete it.")
        self._types = [values.dtype for values in typical]
        return [numbering, *typical[1:]] if counts and self.num_points else typical

    def _chunks(self, size: int) -> Iterator[PointCloud]:
        def tables() -> Iterator[dict[str, np.ndarray]]:
            yield {name: np.empty(0, dtype) for name, dtype in zip(self.names, self._types, strict=True)}
            for batch in self._batches():
                table = zip(self.names, self._parse(batch, self._texts), self._types, strict=True)
                yield {name: values if dtype.kind == "U" else values.astype(dtype) for name, values, dtype in table}

        return map(self._from_columns, regrouped(tables(), size))

    def _parse(self, batch: Sequence[Line], texts: Collection[int]) -> list[np.ndarray]:
        if not texts and (table := self._parse_plain([line for _, line in batch])):
            return table
        columns = enumerate(zip(*(self._row(*line) for line in batch), strict=True))
        return [_text(cells) if index in texts else self._column(cells) for index, cells in columns]

    def _parse_plain(self, lines: list[str]) -> list[np.ndarray] | None:
        """The fast way, for rows of nothing but plain numbers."""
        layout = self.layout
        if layout.decimal == ",":
            if layout.separator == "," or any("." in line for line in lines):
                return None
            lines = [line.replace(",", ".") for line in lines]
        try:
            values = np.loadtxt(lines, delimiter=layout.separator.strip(" ") or None, comments=None, ndmin=2)
        except ValueError:
            return None
        exact = not (abs(values[np.isfinite(values)]) >= 2**53).any()
        return list(map(_narrowest, values.T)) if values.shape == (len(lines), layout.width) and exact else None

    def _column(self, cells: Sequence[str]) -> np.ndarray:
        if self.layout.decimal == "." and not _NOT_IN_NUMBERS.search("".join(cells)):
            with suppress(ValueError):
                return _numbers(cells)
        numbers = ["nan" if cell.lower() in MISSING else self.layout.number(cell) for cell in cells]
        return _text(cells) if None in numbers else _numbers([number or "" for number in numbers])

    def _row(self, number: int, line: str) -> list[str]:
        line = content(line)
        cells, width = self.layout.cells(line), self.layout.width
        if len(cells) < width or any(cells[width:]):
            hint = "Is the file truncated?" if len(cells) < width else "Are there decimal commas, or too few names?"
            raise InputError(
                f"line {number}, {line[:80]!r}, has {len(cells)} values where {width} are expected. {hint} "
                "Correct the line, or start it with # if it is not a point."
            )
        return cells[:width]


def _text(cells: Sequence[str]) -> np.ndarray:
    return np.array(cells, object if max(map(len, cells)) > _LONGEST_FIXED_TEXT else None)


def _numbers(words: Sequence[str]) -> np.ndarray:
    if max(map(len, words)) > 15:  # time stamps in nanoseconds exceed a float's digits
        for dtype in (np.int64, np.uint64):
            with suppress(ValueError, OverflowError):
                return np.array([int(word) for word in words], dtype)
    return _narrowest(np.array([float(word) for word in words]))


def _narrowest(values: np.ndarray) -> np.ndarray:
    dtype = next((dtype for dtype in (np.int32, np.int64) if records.fits(values, dtype)), np.float64)
    return values.astype(dtype)
