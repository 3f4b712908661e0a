"""Reads LAS and LAZ in chunks."""

import filecmp
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import laspy
import numpy as np

from stratformer.errors import InputError
from stratformer.io import records
from stratformer.io.las import extra_bytes
from stratformer.io.las.crs import crs_of
from stratformer.io.las.header import EXTRA_BYTES, LASZIP, NOTE, PROJECTION, TEXT, WAVEFORMS_BESIDE, Header
from stratformer.io.las.laz import CompressedPoints
from stratformer.io.reader import SCAN_POINTS, CloudReader, truncated, warn_of_unlisted_points
from stratformer.io.source import SourceFile
from stratformer.structures.cloud import PointCloud

RETURNS = ("return_number", "number_of_returns")
_LARGEST_BLOCK = 1 << 28  # bytes


class LasReader(CloudReader):
    header: Header

    def __init__(self, file: SourceFile) -> None:
        super().__init__(file)
        header = self.header = Header.read(file)
        self.num_points, self.extras = header.num_points, extra_bytes.described(header)
        self.no_data = {extra.name: extra.no_data for extra in self.extras if extra.no_data is not None}
        self.stated_bounds = header.values["max_min"].T[::-1].copy()
        self.note = next((data.decode("utf-8", "replace") for data in header.find(NOTE)), None)
        self.comments = b"\n".join(header.find(TEXT)).replace(b"\0", b"").decode("utf-8", "replace").splitlines()
        self._compressed = CompressedPoints(file, header) if header.is_compressed else None
        body = range(header["points_start"], header.points_end(file))
        self._rest = body[self.num_points * header["point_size"] :]
        if not self._compressed and len(body) // header["point_size"] < self.num_points:
            raise truncated(f"{self.num_points:,} points", f"{len(body) // header['point_size']:,}")
        if self._goes_on(decode=False):
            warn_of_unlisted_points(self.path, self.num_points)

    def _goes_on(self, decode: bool = True) -> bool:
        if self._compressed:
            return self._compressed.has_more(decode)
        return records.holds_a_record(self.file, self._rest, self.header["point_size"])

    def waveform_file(self) -> Path | None:
        """The file beside this one in which its header says that its waveforms are."""
        if not self.header["encoding"] & WAVEFORMS_BESIDE or "wavepacket_index" not in self._standard_names():
            return None
        beside = (self.path.with_suffix(suffix) for suffix in (".wdp", ".WDP", ".wdz", ".WDZ"))
        return next((path for path in beside if path.is_file()), None)

    def check_copyable(self, destination: Path) -> None:
        super().check_copyable(destination)
        if (waveforms := self.waveform_file()) and destination.suffix.lower() in (".las", ".laz"):
            target = destination.with_suffix(waveforms.suffix)
            if target.exists() and not destination.exists() and not filecmp.cmp(target, waveforms, shallow=False):
                raise InputError(f"Cannot write {destination}: its waveforms would replace {target}. Move that file.")

    def raw_chunks(self, size: int) -> Iterator[np.ndarray]:
        """The stored points, as bytes [N, point size]."""
        width = self.header["point_size"]
        size = min(size, _LARGEST_BLOCK // width)
        if self._compressed:
            for block in self._compressed.blocks(rows.stop - rows.start for rows in self._spans(size)):
                yield np.frombuffer(block, np.uint8).reshape(-1, width)
            return
        for rows in self._spans(size):
            yield records.read_binary(self.file, self.header["points_start"], np.dtype((np.uint8, (width,))), rows)

    def standard(self, raw: np.ndarray) -> laspy.PackedPointRecord:
        """A copy of the standard dimensions."""
        point_format = self.header.point_format
        packed = raw[:, : point_format.size].copy().view(point_format.dtype())
        return laspy.PackedPointRecord(packed[:, 0], point_format)

    def decode(self, raw: np.ndarray) -> PointCloud:
        points, xyz = self.standard(raw), np.empty((len(raw), 3))
        with np.errstate(over="ignore", invalid="ignore"):
            for axis, name in enumerate("XYZ"):
                xyz[:, axis] = points.array[name] * self.header.scales[axis] + self.header.offsets[axis]
        fields = {name: np.array(points[name]) for name in self._standard_names() if name not in self._shadowed}
        return self._chunk(xyz, fields | {extra.name: extra.values(raw[:, at]) for extra, at in self.extras.items()})

    def _standard_names(self) -> list[str]:
        return list(self.header.point_format.dimension_names)[3:]

    @cached_property
    def _shadowed(self) -> set[str]:
        """The standard dimensions that are blank throughout, because their values lie in extra bytes."""
        shadows = {extra.name.removesuffix("_0") for extra in self.extras}
        names = {name for name in self._standard_names() if extra_bytes.SHADOW_PREFIX + name in shadows}
        for points in map(self.standard, self.raw_chunks(SCAN_POINTS) if names else ()):
            names = {name for name in names if np.isin(np.array(points[name]), (0, name in RETURNS)).all()}
            if not names:
                break
        return names

    def _chunks(self, size: int) -> Iterator[PointCloud]:
        return map(self.decode, self.raw_chunks(size))

    def _read_crs(self) -> Any:
        return crs_of(self.header)

    def _extras(self) -> list[str]:
        kinds = [record.kind for record in self.header.vlrs + self.header.evlrs]
        told = (LASZIP, EXTRA_BYTES, TEXT, NOTE)
        users = {user for user, number in kinds if (user, number) not in told} - {b"copc", b"liblas"}
        if self.crs is not None:
            users.discard(PROJECTION)
        extras = [f"the records of {user.decode('latin-1')!r}" for user in sorted(users)]
        return extras + ["the waveforms"] * ("wavepacket_index" in self._standard_names())
