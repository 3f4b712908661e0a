"""LAZ through lazrs, on several cores where that is safe, and the checks that lazrs leaves out."""

import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import lazrs

from stratformer._files import interruptible
from stratformer.errors import InputError
from stratformer.io.las.header import LASZIP, Header
from stratformer.io.reader import truncated
from stratformer.io.source import SourceFile

_LAYERS = {6: 9, 7: 10, 8: 11, 9: 10, 10: 12}  # of a compressed chunk, by point format; each extra byte adds one
_LARGEST_PARALLEL_CHUNK = 1 << 28  # bytes; lazrs sets aside a whole chunk's
_LARGEST_EMPTY_BODY = 64  # bytes; LAZ without points still has a chunk table, and may have an empty chunk
_PROCESS = os.getpid()


def _is_parallel() -> bool:
    """lazrs's threads do not survive a fork, and a process that was given one thread keeps to it."""
    return os.getpid() == _PROCESS and os.environ.get("OMP_NUM_THREADS") != "1"


def compressor(stream: BinaryIO, layout: lazrs.LazVlr) -> Any:
    return (lazrs.ParLasZipCompressor if _is_parallel() else lazrs.LasZipCompressor)(stream, layout)


class CompressedPoints:
    """LAZ ends with a table of its chunks, which shows without decompressing whether all points are there."""

    def __init__(self, file: SourceFile, header: Header) -> None:
        self._file, self._header = file, header
        self._chunks: list[tuple[int, int]] = []  # points and bytes
        self._last_points = 0  # in the last chunk, where it does not say so itself
        body = header.points_end(file) - header["points_start"]
        self._has_more = body > _LARGEST_EMPTY_BODY + 2 * header["point_size"]
        if header.num_points:
            with library_errors():
                self._check()

    def _check(self) -> None:
        header, start = self._header, self._header["points_start"]
        self._settings = next(iter(header.find(LASZIP)), b"")
        if not self._settings:
            raise InputError("its points are marked as compressed, but it has no LASzip record.")
        layout = lazrs.LazVlr(self._settings)
        extra_size = header["point_size"] - header.point_format.size
        expected = lazrs.LazVlr.new_for_compression(header.point_format.id, extra_size)
        if _items(self._settings) != _items(expected.record_data()):
            raise InputError("its LASzip record does not match its point format.")
        self._has_more = False
        if self._settings[0] == 1:  # the oldest LASzip wrote no chunks
            if header.point_format.id in _LAYERS or layout.uses_variable_size_chunks():
                raise InputError("its LASzip record does not match its point format.")
            return
        table = self._integer(start, 8)
        if table == 2**64 - 1:  # written to a pipe: the offset comes last
            table = self._integer(self._file.size - 8, 8)
        if not start < table <= self._file.size - 8 or self._integer(table + 4, 4) > table - start:
            raise truncated(f"{header.num_points:,} points", "no table of compressed chunks at its end")
        self._chunks = lazrs.read_chunk_table(self._file.stream(start), layout)
        if sum(size for _, size in self._chunks) > table - start:
            raise truncated("more compressed chunks", f"{table - start:,} bytes of them")
        layered = header.point_format.id in _LAYERS
        held = self._count_layered(layout) if layered else sum(points for points, _ in self._chunks)
        if held < header.num_points:
            raise truncated(f"{header.num_points:,} points", f"at most {held:,}")
        if layered or layout.uses_variable_size_chunks():
            self._has_more = held > header.num_points
        else:
            self._last_points = header.num_points - (held - layout.chunk_size())
            self._has_more = self._last_points <= 0 and self._chunks[-1][1] > header["point_size"]

    def _integer(self, position: int, size: int) -> int:
        return int.from_bytes(self._file.read(position, size), "little")

    def _count_layered(self, layout: lazrs.LazVlr) -> int:
        """From format 6 on, a chunk states its points and the sizes of its layers, which lazrs allocates unchecked."""
        header, start, held = self._header, self._header["points_start"] + 8, 0
        count = _LAYERS[header.point_format.id] + header["point_size"] - header.point_format.size
        head = struct.Struct(f"<{header['point_size']}x{1 + count}I")
        for listed, size in self._chunks:
            if size >= head.size:
                points, *layers = head.unpack(self._file.read(start, head.size))
                is_last = not layout.uses_variable_size_chunks() and held + listed >= header.num_points
                if head.size + sum(layers) != size or (points > listed if is_last else points != listed):
                    raise truncated(f"a chunk of {listed:,} points in {size:,} bytes", "another")
                held += points
            elif held < header.num_points and (size or listed):
                raise truncated(f"a chunk of {listed:,} points", f"one of {size:,} bytes")
            start += size
        return held

    def has_more(self, decode: bool) -> bool:
        """Whether it holds more points than the header lists.

        Before format 6, only decoding tells how full the last chunk is: its listed points must need its last bytes.
        """
        if self._has_more or not decode or self._last_points <= 0:
            return self._has_more
        start = self._header["points_start"] + 8 + sum(size for _, size in self._chunks[:-1])
        unchunked, size = b"\1\0" + self._settings[2:], self._last_points * self._header["point_size"]
        try:
            with library_errors():
                cut = io.BytesIO(self._file.read(start, self._chunks[-1][1] - 2))
                lazrs.LasZipDecompressor(cut, unchunked).decompress_many(bytearray(min(size, _LARGEST_PARALLEL_CHUNK)))
        except InputError:
            return False
        return size <= _LARGEST_PARALLEL_CHUNK

    def blocks(self, counts: Iterator[int]) -> Iterator[bytearray]:
        """The records of that many points, each time."""
        size = self._header["point_size"]
        largest = max((points for points, _ in self._chunks), default=0) * size
        parallel = _is_parallel() and len(self._chunks) > 1 and largest <= _LARGEST_PARALLEL_CHUNK
        kind, decompressor = lazrs.ParLasZipDecompressor if parallel else lazrs.LasZipDecompressor, None
        for count in counts:
            block = bytearray(count * size)
            if count:
                with library_errors():
                    decompressor = decompressor or kind(self._file.stream(self._header["points_start"]), self._settings)
                    decompressor.decompress_many(block)
            yield block


def _items(settings: bytes) -> list[bytes]:
    """The type and size of each part of a point."""
    return [settings[at : at + 4] for at in range(34, 34 + 6 * int.from_bytes(settings[32:34], "little"), 6)]


@contextmanager
def library_errors() -> Iterator[None]:
    """A Rust panic is not even an Exception, and lazrs reports Ctrl-C as an error of its own."""
    try:
        with interruptible():
            yield
    except BaseException as error:
        if type(error).__name__ not in ("LazrsError", "PanicException"):
            raise
        raise InputError(f"it is truncated or damaged ({error}). Copy or export it again.") from error
