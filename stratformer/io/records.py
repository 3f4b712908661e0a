"""Fixed-size records, binary or as lines of numbers: the body of PLY, PCD, NPY and KITTI files."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np

from stratformer.errors import InputError
from stratformer.io.reader import truncated
from stratformer.structures.cloud import CHANNELS, PointCloud, colour_fields, field_key, unpack_colour

BATCH_LINES = 100_000
MAX_HEADER_BYTES = 1 << 20


def check_unique(names: Iterable[str]) -> None:
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise InputError(f"the field name {repeated[0]!r} occurs twice. Give each field its own name.")


def whole_number(word: str, what: str) -> int:
    if not re.fullmatch(r"[0-9]{1,19}", word):
        raise InputError(f"{what} must be a whole number, not {word!r}.")
    return int(word)


def read_header(path: Path, last_line: bytes) -> tuple[list[str], int]:
    """The lines of a text header up to the one that matches `last_line`, and the offset of the body."""
    with path.open("rb") as stream:
        head = stream.read(MAX_HEADER_BYTES)
    # Only a header with CRLF line ends may end in one: elsewhere the LF would be the body's first byte.
    first_end = re.search(rb"\r*\n|\r", head)
    line_end = rb"\r" if first_end and first_end.group() == b"\r" else rb"\r*\n"
    match = re.search(rb"(?:\A|[\r\n])[ \t]*" + last_line + rb"[ \t]*(?:" + line_end + rb"|\Z)", head, re.IGNORECASE)
    if match is None:
        if head.startswith((b"\xff\xfe", b"\xfe\xff")) or head[1:6:2] == b"\0\0\0":
            raise InputError("it was saved as UTF-16. Save it as ASCII or UTF-8.")
        raise InputError("its header has no end, so it is truncated or not of the format that its extension names.")
    lines = head[: match.end()].removeprefix(b"\xef\xbb\xbf").splitlines()
    return [line.decode("utf-8", "surrogateescape").strip() for line in lines], match.end()


def body_lines(path: Path, offset: int, header_lines: int) -> Iterator[tuple[int, str]]:
    """The lines after a header that hold something, with their numbers."""
    with path.open(encoding="latin-1") as stream:
        stream.seek(offset)  # one byte a character, so positions are byte offsets
        for number, line in enumerate(stream, header_lines + 1):
            if content := line.partition("#")[0].strip(" \t\n\0\x1a"):
                yield number, content


def check_end(lines: Iterator[tuple[int, str]]) -> None:
    if extra := next(lines, None):
        raise InputError(f"it goes on at line {extra[0]}, after all that its header lists. Correct the counts.")


def read_binary(path: Path, offset: int, dtype: np.dtype, rows: slice) -> np.ndarray:
    count = rows.stop - rows.start
    with path.open("rb") as stream:
        stream.seek(offset + rows.start * dtype.itemsize)
        data = stream.read(count * dtype.itemsize)
    if len(data) < count * dtype.itemsize:
        raise truncated(f"{rows.stop:,} points or more", f"{rows.start + len(data) // dtype.itemsize:,}")
    return np.frombuffer(data, dtype)


def check_binary_size(path: Path, offset: int, dtype: np.dtype, count: int) -> None:
    held = max(path.stat().st_size - offset, 0) // dtype.itemsize
    if held < count:
        raise truncated(f"{count:,} points", f"{held:,}")


def columns_of(records: np.ndarray) -> dict[str, np.ndarray]:
    """The fields of a structured array, each contiguous, writable and in this machine's byte order."""
    return {name: records[name].astype(records[name].dtype.newbyteorder("=")) for name in records.dtype.names or ()}


def records_of(columns: Mapping[str, np.ndarray], byte_order: str = "<") -> np.ndarray:
    dtype = [(name, values.dtype.newbyteorder(byte_order), values.shape[1:]) for name, values in columns.items()]  # type: ignore[arg-type]
    records = np.empty(len(next(iter(columns.values()))), dtype)
    for name, values in columns.items():
        records[name] = values
    return records


def parse_ascii(lines: Iterator[tuple[int, str]], dtype: np.dtype, count: int) -> dict[str, np.ndarray]:
    """The next `count` lines as columns. Memory follows the lines that exist, not `count`."""
    names = dtype.names or ()
    # Types are checked afterwards, since writers print 3.0 into integer fields.
    wide = np.dtype(
        [(name, dtype[name] if dtype[name].base.itemsize == 8 else ("f8", dtype[name].shape)) for name in names]
    )
    parts, done = [np.empty(0, wide)], 0
    while done < count:
        batch = list(islice(lines, min(BATCH_LINES, count - done)))
        if not batch:
            raise truncated(f"{count:,} points", f"{done:,}")
        parts.append(_parse_batch(batch, wide))
        done += len(batch)
    return {name: _narrow(name, np.concatenate([part[name] for part in parts]), dtype[name].base) for name in names}


def _parse_batch(batch: Sequence[tuple[int, str]], dtype: np.dtype) -> np.ndarray:
    width = dtype.itemsize // 8
    try:
        # A C library in a European locale prints decimal commas, and blanks are the only separator here.
        if len(batch[0][1].split()) == width:
            return np.loadtxt([line.replace(",", ".") for _, line in batch], dtype, comments=None, ndmin=1)
    except (ValueError, OverflowError):
        pass
    if len(batch) > 1:
        middle = len(batch) // 2
        return np.concatenate([_parse_batch(batch[:middle], dtype), _parse_batch(batch[middle:], dtype)])
    number, line = batch[0]
    raise InputError(f"line {number} should hold {width} numbers, but reads {line[:80]!r}. Is the file truncated?")


def _narrow(name: str, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    narrow = cast(values, dtype)
    if dtype.kind == "f":
        # Survey coordinates are often declared as float yet printed in full. Rounding would move them by decimetres.
        with np.errstate(invalid="ignore"):
            return values if field_key(name) in ("x", "y", "z") and (abs(narrow - values) > 1e-4).any() else narrow
    if not np.array_equal(narrow, values):
        raise InputError(f"field {name!r} is declared as {dtype.name} but holds {values[narrow != values][0]:g}.")
    return narrow


def cast(values: np.ndarray, dtype: np.dtype | type) -> np.ndarray:
    """`astype` without warnings about values that do not fit; callers compare the result."""
    with np.errstate(invalid="ignore", over="ignore"):
        return values.astype(dtype)


def fits(values: np.ndarray, dtype: np.dtype | type) -> bool:
    """Whether `dtype` holds these numbers exactly."""
    converted = cast(values, dtype)
    return np.array_equal(cast(converted, values.dtype), values, equal_nan=True) and np.array_equal(
        converted < 0, values < 0
    )


def format_rows(columns: Mapping[str, np.ndarray], separator: str = " ") -> Iterator[bytes]:
    """Lines of text, in blocks. Floats get the fewest digits that read back exactly."""
    for start in range(0, len(next(iter(columns.values()))), BATCH_LINES):
        cells = [_format_cells(values[start : start + BATCH_LINES]) for values in columns.values()]
        yield "".join(separator.join(row) + "\n" for row in zip(*cells, strict=True)).encode()


def _format_cells(values: np.ndarray) -> Iterable[str]:
    if values.dtype.kind in "US":
        return map(quoted, values.astype(str).tolist())
    return values.astype(str).tolist() if values.dtype == np.float32 else map(repr, values.tolist())


def quoted(text: str) -> str:
    return '"' + " ".join(text.replace('"', '""').splitlines()) + '"'


def coordinate_columns(cloud: PointCloud, dtype: np.dtype, names: Sequence[str] = "xyz") -> dict[str, np.ndarray]:
    for name in cloud.fields:
        if name in names:
            raise InputError(f"a field may not be called {name!r}, like a coordinate. Rename it.")
    return {name: cloud.xyz[:, axis].astype(dtype) for axis, name in enumerate(names)}


def with_colour_channels(cloud: PointCloud) -> dict[str, np.ndarray]:
    """The fields, with a packed or [N, 3] colour spread over red, green, blue (and alpha), as most formats expect."""
    fields, names = dict(cloud.fields), colour_fields(cloud.fields)
    if len(names) != 1:
        return fields
    colour = fields.pop(names[0])
    if colour.ndim == 1:
        colour = unpack_colour(colour)[:, : len(field_key(names[0]))]
    return {**dict(zip((*CHANNELS, "alpha"), colour.T, strict=False)), **fields}


def single_columns(fields: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Splits a field of k values per point into ``name_0`` ... ``name_{k-1}``, and turns flags into 0 and 1."""
    columns = []
    for name, values in fields.items():
        values = values.astype(np.uint8) if values.dtype == bool else values
        if values.ndim == 1:
            columns.append((name, values))
        else:
            flat = values.reshape(len(values), int(np.prod(values.shape[1:])))
            columns += [(f"{name}_{index}", column) for index, column in enumerate(flat.T)]
    check_unique(name for name, _ in columns)
    return dict(columns)


def numeric(name: str, values: np.ndarray) -> np.ndarray:
    """The field in a type that binary formats have."""
    if values.dtype.kind not in "buif":
        raise InputError(f"field {name!r} is not numeric, and this format holds only numbers. Write .csv or .npz.")
    if values.dtype == bool:
        return values.astype(np.uint8)
    return values.astype(np.float32) if values.dtype == np.float16 else values


def without_blanks(columns: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The columns under names that a header of blank-separated words can hold."""
    names = ["_".join(name.split()) or "unnamed" for name in columns]
    check_unique(names)
    return dict(zip(names, columns.values(), strict=True))


def copy_bytes(stream: BinaryIO, path: Path, span: range) -> None:
    """Appends a part of another file, in blocks."""
    with path.open("rb") as source:
        source.seek(span.start)
        for start in range(span.start, span.stop, 1 << 24):
            stream.write(source.read(min(1 << 24, span.stop - start)))
