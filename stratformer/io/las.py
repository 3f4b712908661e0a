"""Reads LAS 1.0 to 1.4, LAZ and COPC in chunks, through laspy."""

from __future__ import annotations

import multiprocessing
import struct
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import laspy
import lazrs
import numpy as np

from stratformer.errors import InputError
from stratformer.io.reader import CloudReader, truncated, warn_of_unlisted_points
from stratformer.structures.cloud import PointCloud

LASZIP_RECORD = ("laszip encoded", 22204)
# A field whose values do not fit the standard dimension of its name is stored in extra bytes under this prefix.
SHADOW_PREFIX = "scalar_"
_VLR_HEADER = struct.Struct("<2x16sHH32s")
_EVLR_HEADER = struct.Struct("<2x16sHQ32s")
_LAYERS = {6: 9, 7: 10, 8: 11, 9: 10, 10: 12}  # of a compressed chunk, by point format; each extra byte adds one
_LARGEST_PARALLEL_CHUNK = 5_000_000
_LARGEST_EMPTY_BODY = 1024  # bytes; LAZ without points still has a chunk table, and may have an empty chunk


class Record(NamedTuple):
    """Where a variable-length record lies. Copies take its bytes, since laspy rewrites the kinds that it knows."""

    user: str
    number: int
    description: str
    start: int
    data: range


class LasReader(CloudReader):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._size = path.stat().st_size
        self._parallel = True
        with path.open("rb") as stream, _library_errors():
            self.vlrs = self._read_vlrs(stream)
            stream.seek(0)
            self.header = laspy.LasHeader.read_from(stream)
            self.num_points = int(self.header.point_count)
            self.evlrs = self._locate_evlrs(stream)
            self._check_header()
            if self.header.are_points_compressed and self.num_points:
                self._check_chunk_table(stream)
        # Kept as plain records, from which write_cloud takes the CRS.
        self.header.vlrs[:] = [self.load(record) for record in self.vlrs]
        self.header.evlrs = [self.load(record) for record in self.evlrs if record.user == "LASF_Projection"]

    def load(self, record: Record) -> laspy.VLR:
        with self.path.open("rb") as stream:
            stream.seek(record.data.start)
            return laspy.VLR(record.user, record.number, record.description, stream.read(len(record.data)))

    def _read_vlrs(self, stream: BinaryIO) -> list[Record]:
        head = stream.read(227)
        if not head.startswith(b"LASF"):
            raise InputError("it does not start with 'LASF', so it is not a LAS or LAZ file.")
        if len(head) < 227:
            raise truncated("a header of 227 bytes", f"{len(head)}")
        header_size, points_start, count = struct.unpack_from("<HII", head, 94)
        if not header_size <= points_start <= self._size:
            raise truncated(f"points from byte {points_start:,}", f"{self._size:,} bytes")
        return list(_walk_records(stream, header_size, points_start, count, _VLR_HEADER))

    def _locate_evlrs(self, stream: BinaryIO) -> list[Record]:
        header = self.header
        start, count = header.start_of_first_evlr, header.number_of_evlrs
        if not count and header.global_encoding.waveform_data_packets_internal:
            start = header.start_of_waveform_data_packet_record  # LAS 1.3 has this one extended record
            count = int(header.offset_to_point_data <= start < self._size)
        return list(_walk_records(stream, start, self._size, count, _EVLR_HEADER))

    def _check_header(self) -> None:
        header = self.header
        if not (np.isfinite([*header.scales, *header.offsets]).all() and header.scales.all()):
            raise InputError(f"its header is damaged: the scales are {header.scales}, the offsets {header.offsets}.")
        if str(header.version) not in ("1.0", *laspy.supported_versions()):
            raise InputError(f"its header gives the unknown LAS version {header.version}.")
        header.point_format.dtype()  # fails if extra dimensions share a name
        body = max((self.evlrs[0].start if self.evlrs else self._size) - header.offset_to_point_data, 0)
        if header.are_points_compressed:
            goes_on = not self.num_points and body > _LARGEST_EMPTY_BODY
        else:
            held = body // header.point_format.size
            if held < self.num_points:
                raise truncated(f"{self.num_points:,} points", f"{held:,}")
            goes_on = held > self.num_points
        if goes_on:
            warn_of_unlisted_points(self.path, self.num_points)

    def _check_chunk_table(self, stream: BinaryIO) -> None:
        """LAZ ends with a table of its chunks, which shows without decompressing whether all points are there."""
        found = [record for record in self.vlrs if record[:2] == LASZIP_RECORD]
        if not found:
            raise InputError("its points are marked as compressed, but it has no LASzip record.")
        settings = self.load(found[0]).record_data
        layout, start = lazrs.LazVlr(settings), self.header.offset_to_point_data
        if layout.item_size() != self.header.point_format.size:
            raise InputError("its LASzip record does not match its point format.")
        if settings[0] == 1:  # the oldest LASzip wrote no chunks
            self._parallel = False
            return
        table = _read_integer(stream, start, 8)
        if table == 2**64 - 1:  # written to a pipe: the offset comes last
            table = _read_integer(stream, self._size - 8, 8)
        if not start < table <= self._size - 8 or _read_integer(stream, table + 4, 4) > table - start:
            raise truncated(f"{self.num_points:,} points", "no table of compressed chunks at its end")
        stream.seek(start)
        chunks = lazrs.read_chunk_table(stream, layout)
        if sum(size for _, size in chunks) > table - start:
            raise truncated("more compressed chunks", f"{table - start:,} bytes of them")
        layered = self.header.point_format.id in _LAYERS
        held = self._count_layered(stream, chunks) if layered else sum(points for points, _ in chunks)
        if held < self.num_points:
            raise truncated(f"{self.num_points:,} points", f"at most {held:,}")
        self._parallel = max(points for points, _ in chunks) <= _LARGEST_PARALLEL_CHUNK

    def _count_layered(self, stream: BinaryIO, chunks: list[tuple[int, int]]) -> int:
        """From format 6 on, a chunk states its points and the sizes of its layers, which lazrs allocates unchecked."""
        point_format, start, held = self.header.point_format, self.header.offset_to_point_data + 8, 0
        head = struct.Struct(f"<{point_format.size}x{1 + _LAYERS[point_format.id] + point_format.num_extra_bytes}I")
        for _, size in chunks:
            if size >= head.size:
                stream.seek(start)
                points, *layers = head.unpack(stream.read(head.size))
                if sum(layers) > size:
                    raise truncated(f"a chunk of {sum(layers):,} bytes", f"one of {size:,}")
                held += points
            start += size
        return held

    def raw_chunks(self, size: int) -> Generator[laspy.ScaleAwarePointRecord, None, None]:
        """The stored point records."""
        backend = laz_backend() if self._parallel else laspy.LazBackend.Lazrs
        with _library_errors(), laspy.open(self.path, laz_backend=backend, read_evlrs=False) as reader:
            for rows in self._spans(size):
                points = reader.read_points(rows.stop - rows.start)
                if len(points) < rows.stop - rows.start:
                    raise truncated(f"{self.num_points:,} points", f"{rows.start + len(points):,}")
                yield points

    def decode(self, points: laspy.ScaleAwarePointRecord) -> PointCloud:
        with np.errstate(over="ignore", invalid="ignore"), _library_errors():
            xyz = np.stack([points.array[axis] for axis in "XYZ"], axis=1) * self.header.scales + self.header.offsets
            names = list(points.point_format.dimension_names)[3:]
            fields = {name: np.array(points[name]) for name in names}
        for name in points.point_format.standard_dimension_names:
            if any(f"{SHADOW_PREFIX}{name}{part}" in fields for part in ("", "_0")) and not fields[name].any():
                del fields[name]
        return PointCloud(xyz, fields, colour_scale=self._find_colour_scale, header=self.header)

    def bounds(self) -> np.ndarray:
        box = np.stack([self.header.mins, self.header.maxs])
        stated = self.num_points and np.isfinite(box).all() and box.any() and (box[0] <= box[1]).all()
        return box if stated else super().bounds()

    def _chunks(self, size: int) -> Iterator[PointCloud]:
        return map(self.decode, self.raw_chunks(size))

    def _extras(self) -> list[str]:
        has_crs = any(record.user == "LASF_Projection" for record in self.vlrs + self.evlrs)
        return ["the coordinate reference system"] if has_crs else []


def laz_backend() -> laspy.LazBackend:
    """lazrs's thread pool does not survive a fork, so worker processes do without it."""
    return laspy.LazBackend.Lazrs if multiprocessing.parent_process() else laspy.LazBackend.LazrsParallel


def _walk_records(stream: BinaryIO, start: int, end: int, count: int, layout: struct.Struct) -> Iterator[Record]:
    for index in range(count):
        if start + layout.size <= end:
            stream.seek(start)
            user, number, length, description = layout.unpack(stream.read(layout.size))
            data = range(start + layout.size, start + layout.size + length)
            if data.stop <= end:
                yield Record(ascii_text(user), number, ascii_text(description), start, data)
                start = data.stop
                continue
        raise truncated(f"{count:,} variable-length records", f"{index:,}")


def ascii_text(text: bytes | str) -> str:
    """A header string as laspy can write it."""
    raw = text.encode() if isinstance(text, str) else text
    return raw.partition(b"\0")[0].decode("latin-1").encode("ascii", "replace").decode()


def _read_integer(stream: BinaryIO, position: int, size: int) -> int:
    stream.seek(position)
    return int.from_bytes(stream.read(size), "little")


@contextmanager
def _library_errors() -> Iterator[None]:
    """laspy and lazrs report damage with many types of exception. A Rust panic is not even an Exception."""
    try:
        yield
    except (InputError, OSError, MemoryError):
        raise
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise InputError(f"it is truncated or damaged ({error}). Copy or export it again.") from error
