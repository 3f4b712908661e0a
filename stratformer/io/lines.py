"""Lines of text in blocks, and the rows of numbers that make the body of an ASCII PLY or PCD file."""

import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np

from stratformer.errors import InputError
from stratformer.io.reader import SCAN_POINTS, truncated
from stratformer.io.records import cast
from stratformer.io.source import SourceFile
from stratformer.structures.cloud import field_key

Line = tuple[int, str]  # its number and its text
Table = dict[str, np.ndarray]

MAX_LINE = 1 << 20
# How C libraries, mostly on Windows, print what is not finite: -1.#IND, 1.#INF00, -nan(ind).
NOT_FINITE = re.compile(r"(?<!\S)[+-]?(1[.,]#[a-z][a-z0-9+-]*|nan\(\w*\))(?!\S)", re.IGNORECASE)
_BLOCK_CHARACTERS = 1 << 18
_BATCH_CELLS = 200_000


def line_blocks(file: SourceFile, encoding: str, start: int = 0, number: int = 1) -> Iterator[tuple[int, list[str]]]:
    """Whole lines with their ends, each block with the number of its first line. Undecodable bytes are kept."""
    errors = "replace" if encoding.startswith(("utf_16", "utf_32")) else "surrogateescape"
    with io.TextIOWrapper(file.stream(start), encoding, errors, newline="") as stream:
        while block := stream.read(_BLOCK_CHARACTERS):
            lines = io.StringIO(block + stream.readline(MAX_LINE + 1), newline="").readlines()
            if len(lines[-1]) > MAX_LINE:
                raise InputError(
                    f"line {number + len(lines) - 1} is longer than the limit of {MAX_LINE:,} characters. "
                    "Does the file hold text, with a point a line?"
                )
            yield number, lines
            number += len(lines)


def regrouped(tables: Iterable[Table], size: int) -> Iterator[Table]:
    """The same rows in tables of at most `size`. With no rows at all, the first table."""
    size = min(size, SCAN_POINTS)  # larger ones parse no faster, and are in memory twice while they are joined
    parts: list[Table] = []
    held, is_first = 0, True
    for table in tables:
        parts.append(table)
        held += row_count(table)
        if held >= size:
            joined, whole = _joined(parts), held - held % size
            parts = [{name: values[whole:].copy() for name, values in joined.items()}]
            held, is_first = held % size, False
            for start in range(0, whole, size):
                yield {name: values[start : start + size] for name, values in joined.items()}
    if held or is_first:
        yield _joined(parts)


def _joined(tables: Sequence[Table]) -> Table:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def row_count(table: Mapping[str, np.ndarray]) -> int:
    return len(next(iter(table.values())))


def body_lines(file: SourceFile, start: int, header_lines: int) -> Iterator[Line]:
    """The lines after a header that hold something."""
    for first, lines in line_blocks(file, "latin-1", start, header_lines + 1):
        for number, line in enumerate(lines, first):
            if content := line.strip(" \t\r\n\0\x1a"):
                yield number, content


def check_end(lines: Iterator[Line]) -> None:
    if extra := next(lines, None):
        raise InputError(f"it goes on at line {extra[0]}, after all that its header lists. Correct the counts.")


def checked_types(lines: Iterator[Line], dtype: np.dtype, count: int) -> np.dtype:
    """Checks the next `count` lines, and returns the types that hold them.

    Survey coordinates are often declared as float yet printed in full. Rounding would move them by decimetres.
    """
    types = {name: dtype[name] for name in dtype.names or ()}
    for batch in _batches(lines, dtype, count):
        for name, declared in types.items():
            values, narrow = batch[name], cast(batch[name], declared.base)
            if declared.base.kind != "f" and not np.array_equal(narrow, values):
                wrong = values[narrow != values][0]
                raise InputError(f"field {name!r} is declared as {declared.base.name} but holds {wrong:g}.")
            with np.errstate(invalid="ignore"):
                if field_key(name) in ("x", "y", "z") and (abs(narrow - values) > 1e-4).any():
                    types[name] = np.dtype(np.float64)
    return np.dtype(list(types.items()))


def parse_rows(lines: Iterator[Line], dtype: np.dtype, count: int, size: int) -> Iterator[Table]:
    """The next `count` lines as columns, `size` rows at a time."""
    names, batches = dtype.names or (), _batches(lines, dtype, count)
    return regrouped(({name: cast(rows[name], dtype[name].base) for name in names} for rows in batches), size)


def _batches(lines: Iterator[Line], dtype: np.dtype, count: int) -> Iterator[np.ndarray]:
    # All is read with 64 bits, since writers print 3.0 into integer fields.
    types = ((name, dtype[name]) for name in dtype.names or ())
    wide = np.dtype([(name, kind if kind.base.itemsize == 8 else ("f8", kind.shape)) for name, kind in types])
    yield np.empty(0, wide)
    done = 0
    while done < count:
        batch = list(islice(lines, min(8 * _BATCH_CELLS // wide.itemsize + 1, count - done)))
        if not batch:
            raise truncated(f"{count:,} points", f"{done:,}")
        yield _parse_batch(batch, wide)
        done += len(batch)


def _parse_batch(batch: Sequence[Line], dtype: np.dtype) -> np.ndarray:
    width = dtype.itemsize // 8
    # A C library in a European locale prints decimal commas, and blanks are the only separator here.
    text = "\n".join([line for _, line in batch]).replace(",", ".")
    text = NOT_FINITE.sub("nan", text) if "#" in text or "(" in text else text
    try:
        if len(batch[0][1].split()) == width:
            rows = np.loadtxt(text.split("\n"), dtype, comments=None, ndmin=1)
            if len(rows) == len(batch):
                return rows
    except (ValueError, OverflowError):
        pass
    if len(batch) > 1:
        middle = len(batch) // 2
        return np.concatenate([_parse_batch(batch[:middle], dtype), _parse_batch(batch[middle:], dtype)])
    number, line = batch[0]
    raise InputError(f"line {number} should hold {width} numbers, but reads {line[:80]!r}. Is the file truncated?")


def format_rows(columns: Mapping[str, np.ndarray], separator: str) -> Iterator[bytes]:
    """Lines of UTF-8, in blocks."""
    step = _BATCH_CELLS // len(columns) + 1
    for start in range(0, row_count(columns), step):
        rows = zip(*(format_cells(values[start : start + step]) for values in columns.values()), strict=True)
        lines: Iterator[str] = map(separator.join, rows)
        if separator == " ":  # only between other separators may a quoted cell span lines
            lines = (" ".join(line.splitlines()) for line in lines)
        yield "".join(line + "\n" for line in lines).encode("utf-8", "surrogateescape")


def format_cells(values: np.ndarray) -> list[str]:
    """Floats get the fewest digits that read back exactly."""
    if values.dtype.kind in "USO":
        texts = values.astype(str) if values.dtype.kind == "S" else values
        return [quoted(str(text)) for text in texts.tolist()]
    return values.astype(str).tolist() if values.dtype == np.float32 else list(map(repr, values.tolist()))


def quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'
