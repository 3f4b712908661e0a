"""The header and the variable-length records, kept as bytes: a copy changes only what it must."""

from __future__ import annotations

import datetime
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import laspy
import numpy as np

from stratformer.errors import InputError
from stratformer.io.reader import truncated
from stratformer.io.source import SourceFile

# Records, by user id and number.
LASZIP = (b"laszip encoded", 22204)
TEXT, EXTRA_BYTES, WAVEFORMS = (b"LASF_Spec", 3), (b"LASF_Spec", 4), (b"LASF_Spec", 65535)
PROJECTION = b"LASF_Projection"
WKT = (PROJECTION, 2112)
NOTE = (b"stratformer", 1)
# Bits of the global encoding.
WAVEFORMS_INSIDE, WAVEFORMS_BESIDE, CRS_IS_WKT = 2, 4, 16

MAX_RECORDS = 100_000
MAX_RECORD_BYTES = 1 << 28
_SIZES = (227, 227, 227, 235, 375, 393)  # by minor version
_VLR, _EVLR = struct.Struct("<2s16sHH32s"), struct.Struct("<2s16sHQ32s")
_point_format = cache(laspy.PointFormat)
_FIELDS = np.dtype(
    [
        *[("signature", "S4"), ("source_id", "<u2"), ("encoding", "<u2"), ("project", "V16")],
        *[("major", "u1"), ("minor", "u1"), ("system", "S32"), ("software", "S32"), ("day", "<u2"), ("year", "<u2")],
        *[("size", "<u2"), ("points_start", "<u4"), ("num_vlrs", "<u4"), ("format", "u1"), ("point_size", "<u2")],
        *[("legacy_count", "<u4"), ("legacy_by_return", "<u4", 5), ("scales", "<f8", 3), ("offsets", "<f8", 3)],
        *[("max_min", "<f8", (3, 2)), ("waveforms_start", "<u8"), ("evlrs_start", "<u8"), ("num_evlrs", "<u4")],
        *[("count", "<u8"), ("by_return", "<u8", 15), ("times", "V18")],
    ]
)


class Record(NamedTuple):
    """`data` is None for waveforms and whatever else is too large to hold; `span` finds it in the file."""

    user: bytes
    number: int
    data: bytes | None
    description: bytes = b""
    span: range = range(0)
    reserved: bytes = b""

    @property
    def kind(self) -> tuple[bytes, int]:
        return self.user.partition(b"\0")[0], self.number

    def head(self, extended: bool) -> bytes:
        size = len(self.span if self.data is None else self.data)
        if size > 0xFFFF and not extended:
            raise InputError(f"a LAS record holds at most 65,535 bytes, not {size:,}.")
        return (_EVLR if extended else _VLR).pack(self.reserved, self.user, self.number, size, self.description)


@dataclass
class Header:
    """`values` has the fields of the newest version; those that an older one lacks are 0."""

    values: Any
    vlrs: list[Record] = field(default_factory=list)
    evlrs: list[Record] = field(default_factory=list)
    after_header: bytes = b""
    after_vlrs: bytes = b""

    @classmethod
    def new(cls, point_format: int) -> Header:
        values, today = np.zeros((), _FIELDS), datetime.date.today()
        values["signature"], values["system"], values["software"] = b"LASF", b"OTHER", b"stratformer"
        values["major"], values["minor"], values["format"], values["encoding"] = 1, 4, point_format, CRS_IS_WKT
        values["day"], values["year"] = today.timetuple().tm_yday, today.year
        return cls(values)

    @classmethod
    def read(cls, file: SourceFile) -> Header:
        head = file.read(0, _FIELDS.itemsize)
        if not head.startswith(b"LASF"):
            raise InputError("it does not start with 'LASF', so it is not a LAS or LAZ file.")
        if len(head) < _SIZES[0]:
            raise truncated("a header of 227 bytes", f"{len(head)}")
        if head[24] != 1 or head[25] >= len(_SIZES):
            raise InputError(f"its header gives the unknown LAS version {head[24]}.{head[25]}.")
        size, points_start, count = struct.unpack_from("<HII", head, 94)
        if not _SIZES[0] <= size <= points_start <= file.size:
            raise truncated(f"{size:,} bytes of header and points from byte {points_start:,}", f"{file.size:,} bytes")
        if points_start > MAX_RECORD_BYTES:
            raise InputError(f"its header and records take {points_start:,} bytes, and the limit is 256 MiB.")
        known = min(size, _SIZES[head[25]])
        header = cls(np.frombuffer(head[:known].ljust(_FIELDS.itemsize, b"\0"), _FIELDS).reshape(()).copy())
        header._check()
        header.vlrs = list(_walk(file, range(size, points_start), count, _VLR))
        end = header.vlrs[-1].span.stop if header.vlrs else size
        header.after_header, header.after_vlrs = file.read(known, size - known), file.read(end, points_start - end)
        start, count = header["evlrs_start"], header["num_evlrs"]
        if not count and header["encoding"] & WAVEFORMS_INSIDE:  # LAS 1.3 has this one extended record
            start = header["waveforms_start"]
            count = int(points_start <= start < file.size)
        header.evlrs = list(_walk(file, range(start, file.size), count, _EVLR))
        return header

    def _check(self) -> None:
        if not (np.isfinite([*self.scales, *self.offsets]).all() and self.scales.all()):
            raise InputError(f"its header is damaged: the scales are {self.scales}, the offsets {self.offsets}.")
        if self["format"] & 63 > 10 or self["point_size"] < self.point_format.size:
            raise InputError(f"LAS has no point format {self['format'] & 63} of {self['point_size']} bytes.")

    def __getitem__(self, name: str) -> int:
        return int(self.values[name])

    @property
    def point_format(self) -> laspy.PointFormat:
        """The standard dimensions."""
        return _point_format(self["format"] & 63)

    @property
    def is_compressed(self) -> bool:
        return self["format"] >> 6 == 2

    @property
    def num_points(self) -> int:
        """Writers of LAS 1.4 may fill in either count."""
        return max(self["count"], self["legacy_count"])

    @property
    def scales(self) -> np.ndarray:
        return self.values["scales"]

    @property
    def offsets(self) -> np.ndarray:
        return self.values["offsets"]

    def points_end(self, file: SourceFile) -> int:
        return self.evlrs[0].span.start - _EVLR.size if self.evlrs else file.size

    def find(self, kind: tuple[bytes, int]) -> list[bytes]:
        return [record.data for record in self.vlrs + self.evlrs if record.kind == kind and record.data is not None]

    def to_bytes(self) -> bytes:
        """Everything before the points, with the sizes brought up to date."""
        known = _SIZES[self["minor"]]
        records = b"".join(record.head(False) + (record.data or b"") for record in self.vlrs) + self.after_vlrs
        self.values["size"], self.values["num_vlrs"] = known + len(self.after_header), len(self.vlrs)
        self.values["points_start"] = self["size"] + len(records)
        return self.values.tobytes()[:known] + self.after_header + records


def _walk(file: SourceFile, area: range, count: int, layout: struct.Struct) -> Iterator[Record]:
    start, held = area.start, 0
    for index in range(count):
        if index == MAX_RECORDS:
            raise InputError(f"it has {count:,} variable-length records, and the limit is {MAX_RECORDS:,}.")
        reserved, user, number, size, description = layout.unpack(file.read(start, layout.size).ljust(layout.size))
        span = range(start + layout.size, start + layout.size + size)
        if span.stop > area.stop:
            raise truncated(f"{count:,} variable-length records", f"{index:,}")
        record = Record(user, number, None, description, span, reserved)
        if record.kind != WAVEFORMS and record.kind[0] != b"copc" and held + size <= MAX_RECORD_BYTES:
            record, held = record._replace(data=file.read(span.start, size)), held + size
        yield record
        start = span.stop
