"""Text headers, fixed-size binary records and the columns that they hold."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from stratformer.errors import InputError
from stratformer.io.reader import truncated
from stratformer.io.source import SourceFile
from stratformer.structures.cloud import PointCloud

MAX_HEADER_BYTES = 1 << 20
MAX_FIELDS = 4096


def check_field_count(count: int) -> None:
    if count > MAX_FIELDS:
        raise InputError(f"it has {count:,} fields, and the limit is {MAX_FIELDS:,}. Does it hold a point a row?")


def check_unique(names: Iterable[str]) -> None:
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise InputError(f"the field name {repeated[0]!r} occurs twice. Give each field its own name.")


def whole_number(word: str, what: str) -> int:
    if not re.fullmatch(r"[0-9]{1,19}", word):
        raise InputError(f"{what} must be a whole number, not {word!r}.")
    return int(word)


def read_header(file: SourceFile, last_line: bytes) -> tuple[list[str], int]:
    """The lines of a text header up to the one that matches `last_line`, and the offset of the body."""
    head = file.read(0, MAX_HEADER_BYTES)
    # Only a header with CRLF line ends may end in one: elsewhere the LF would be the body's first byte.
    first_end = re.search(rb"\r{0,2}\n|\r", head)
    line_end = rb"\r" if first_end and first_end.group() == b"\r" else rb"\r{0,2}\n"
    match = re.search(rb"(?:\A|[\r\n])[ \t]*" + last_line + rb"[ \t]*(?:" + line_end + rb"|\Z)", head, re.IGNORECASE)
    if match is None:
        if head.startswith((b"\xff\xfe", b"\xfe\xff")) or head[1:6:2] == b"\0\0\0":
            raise InputError("it was saved as UTF-16. Save it as ASCII or UTF-8.")
        if file.size > MAX_HEADER_BYTES:
            raise InputError("its header does not end within the limit of 1 MiB. Is its extension right?")
        raise InputError("its header has no end, so it is truncated or not of the format that its extension names.")
    lines = head[: match.end()].removeprefix(b"\xef\xbb\xbf").splitlines()
    return [line.decode("utf-8", "surrogateescape").strip() for line in lines], match.end()


def read_binary(file: SourceFile, offset: int, dtype: np.dtype, rows: slice) -> np.ndarray:
    count = rows.stop - rows.start
    data = file.read(offset + rows.start * dtype.itemsize, count * dtype.itemsize)
    if len(data) < count * dtype.itemsize:
        raise truncated(f"{rows.stop:,} points or more", f"{rows.start + len(data) // dtype.itemsize:,}")
    return np.frombuffer(data, dtype)


def check_binary_size(file: SourceFile, offset: int, dtype: np.dtype, count: int) -> None:
    held = max(file.size - offset, 0) // dtype.itemsize
    if held < count:
        raise truncated(f"{count:,} points", f"{held:,}")


def holds_a_record(file: SourceFile, rest: range, size: int) -> bool:
    """Whether the bytes after the listed points could be another point, rather than padding."""
    return len(rest) >= size and any(block.strip(b"\0") for block in file.blocks(rest))


def columns_of(records: np.ndarray) -> dict[str, np.ndarray]:
    """The fields of a structured array, each contiguous, writable and in this machine's byte order."""
    return {name: records[name].astype(records[name].dtype.newbyteorder("=")) for name in records.dtype.names or ()}


def records_of(columns: Mapping[str, np.ndarray], byte_order: str = "<") -> np.ndarray:
    dtype = [(name, values.dtype.newbyteorder(byte_order), values.shape[1:]) for name, values in columns.items()]  # type: ignore[arg-type]
    records = np.empty(len(next(iter(columns.values()))), dtype)
    for name, values in columns.items():
        records[name] = values
    return records


def cast(values: np.ndarray, dtype: np.dtype | type) -> np.ndarray:
    """`astype` without warnings about values that do not fit; callers compare the result."""
    with np.errstate(invalid="ignore", over="ignore"):
        return values.astype(dtype)


def fits(values: np.ndarray, dtype: np.dtype | type) -> bool:
    """Whether `dtype` holds these numbers exactly."""
    converted = cast(values, dtype)
    same_signs = np.array_equal(converted < 0, values < 0)
    return same_signs and np.array_equal(cast(converted, values.dtype), values, equal_nan=True)


def coordinate_columns(cloud: PointCloud, dtype: np.dtype, names: Sequence[str] = "xyz") -> dict[str, np.ndarray]:
    for name in cloud.fields:
        if name in names:
            raise InputError(f"a field may not be called {name!r}, like a coordinate. Rename it.")
    return {name: cloud.xyz[:, axis].astype(dtype) for axis, name in enumerate(names)}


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
