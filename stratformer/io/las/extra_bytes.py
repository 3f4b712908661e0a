"""Extra Bytes: the fields that follow the standard dimensions of each point, and the records that describe them."""

import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from stratformer.errors import InputError
from stratformer.io import records
from stratformer.io.las.header import EXTRA_BYTES, Header

# A field whose values do not fit the standard dimension of its name is stored under this prefix.
SHADOW_PREFIX = "scalar_"
# Reserved, data type, options, name, no-data values, limits, scales, offsets, description.
_DESCRIPTOR = struct.Struct("<2xBB32s4x24s48x24s24s32s")
_TYPES = ["<u1", "<i1", "<u2", "<i2", "<u4", "<i4", "<u8", "<i8", "<f4", "<f8"]
_HAS_NO_DATA, _HAS_SCALE, _HAS_OFFSET = 1, 8, 16


class Extra(NamedTuple):
    """One field. Its `name` is unique in the file; the descriptor has the name as stored."""

    name: str
    descriptor: bytes

    @property
    def dtype(self) -> np.dtype:
        kind, options = self.descriptor[2:4]
        base, count = (_TYPES[(kind - 1) % 10], (kind + 9) // 10) if kind else ("u1", options)
        return np.dtype(base) if count == 1 else np.dtype((base, (count,)))

    def values(self, data: np.ndarray) -> np.ndarray:
        """From its bytes [N, size]."""
        return self._scaled(data.copy().view(self.dtype.base).reshape(len(data), *self.dtype.shape))

    @property
    def no_data(self) -> Any:
        """On the scale of `values`, or None."""
        kind, options, _, stored, *_ = _DESCRIPTOR.unpack(self.descriptor)
        if not kind or not options & _HAS_NO_DATA:
            return None
        wide = np.frombuffer(stored, f"<{self.dtype.base.kind}8")[: (kind + 9) // 10]
        narrow = records.cast(wide, self.dtype.base)
        if narrow.dtype.kind != "f" and (narrow != wide).any():  # no point can hold it
            return None
        return self._scaled(narrow.reshape(1, *self.dtype.shape))[0].tolist()

    def _scaled(self, values: np.ndarray) -> np.ndarray:
        kind, options, _, _, scales, offsets, _ = _DESCRIPTOR.unpack(self.descriptor)
        count = (kind + 9) // 10
        with np.errstate(over="ignore", invalid="ignore"):
            if kind and options & _HAS_SCALE:
                values = values * np.frombuffer(scales, "<f8")[:count]
            if kind and options & _HAS_OFFSET:
                values = values + np.frombuffer(offsets, "<f8")[:count]
        return values


def described(header: Header) -> dict[Extra, slice]:
    """The fields of all Extra Bytes records, each with its place among a point's bytes."""
    start, end = header.point_format.size, header["point_size"]
    taken = set(header.point_format.dimension_names)
    extras = {}
    for descriptor in _descriptors(header):
        if descriptor[2] > 30:
            raise InputError(f"an Extra Bytes record gives the unknown data type {descriptor[2]}.")
        size = Extra("", descriptor).dtype.itemsize if any(descriptor[2:4]) else 0
        if start + size > end:  # programs that drop a field may leave its record
            break
        if size:
            stored = descriptor[4:36].partition(b"\0")[0]
            extras[Extra(_free_name(_decoded(stored) or "unnamed", taken), descriptor)] = slice(start, start + size)
        start += size
    # The bytes that remain need a descriptor too, or no field could follow them in a copy.
    # laspy reads a count of 8 or more as flags, hence the pieces.
    for index, first in enumerate(range(start, end, 7)):
        name, size = _free_name(f"ExtraBytes{index or ''}", taken), min(7, end - first)
        extras[Extra(name, _DESCRIPTOR.pack(0, size, name.encode(), b"", b"", b"", b""))] = slice(first, first + size)
    return extras


def _descriptors(header: Header) -> list[bytes]:
    size = _DESCRIPTOR.size
    found = dict.fromkeys(header.find(EXTRA_BYTES))  # a record may be there twice, as a VLR and as an EVLR
    descriptors = [data[at : at + size] for data in found for at in range(0, len(data) - size + 1, size)]
    records.check_field_count(len(descriptors))
    return descriptors


def _decoded(name: bytes) -> str:
    """The specification asks for ASCII. Programs write UTF-8 or Latin-1."""
    text = name.decode("utf-8", "replace")
    return text if text.encode() == name else name.decode("latin-1")


def _free_name(name: str, taken: set[str]) -> str:
    free, number = name, 0
    while free in taken:
        number += 1
        free = f"extra_{name}" if number == 1 else f"extra_{name}_{number}"
    taken.add(free)
    return free


def encode(fields: Mapping[str, np.ndarray], no_data: Mapping[str, Any]) -> Iterator[tuple[Extra, np.ndarray]]:
    """New fields, each with its bytes [N, size]."""
    for name, values in fields.items():
        parts = {name: values} if values.shape[1:] in ((2,), (3,)) else records.single_columns({name: values})
        for part_name, part in parts.items():
            stored = part_name.encode("utf-8", "surrogateescape")
            if len(stored) > 32 or part_name in ("X", "Y", "Z"):
                raise InputError(f"LAS needs field names of at most 32 bytes, other than X, Y, Z. Rename {name!r}.")
            count, code = part.shape[1] if part.ndim == 2 else 1, f"<{part.dtype.kind}{part.dtype.itemsize}"
            declared = np.resize(no_data.get(name, []), count if name in no_data else 0)
            blank = records.cast(declared, np.dtype(f"<{part.dtype.kind}8")).tobytes()
            kind = _TYPES.index(code) + 1 + 10 * (count - 1)
            descriptor = _DESCRIPTOR.pack(kind, _HAS_NO_DATA if blank else 0, stored, blank, b"", b"", b"")
            data = np.ascontiguousarray(part, code).view(np.uint8).reshape(len(part), count * part.dtype.itemsize)
            yield Extra(part_name, descriptor), data
