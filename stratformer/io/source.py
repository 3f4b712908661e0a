"""The one open file from which all passes of a reader read."""

import io
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stratformer.errors import InputError

_BLOCK_BYTES = 1 << 24


class SourceFile:
    """Reads at given positions, so that nested passes and forked workers do not disturb each other.

    A file that is replaced by another stays readable as it was. After `close`, and in another process, it is opened
    again on demand, provided that the path still leads to the same file.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._location = path, path.absolute()
        self._descriptor: int | None = None
        self._opened: os.stat_result | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_descriptor": None, "_close": None}

    def descriptor(self) -> int:
        if self._descriptor is None:
            self._descriptor = os.open(self._location, os.O_RDONLY | getattr(os, "O_BINARY", 0))
            self._close = weakref.finalize(self, os.close, self._descriptor)
            status = os.fstat(self._descriptor)
            self._opened = self._opened or status
            if _identity(status) != _identity(self._opened):
                self.close()
                raise _changed()
        return self._descriptor

    def close(self) -> None:
        if self._descriptor is not None:
            self._descriptor = None
            self._close()

    @property
    def size(self) -> int:
        return (self._opened or os.fstat(self.descriptor())).st_size

    def check_unedited(self) -> None:
        """Raises if the bytes of the open file have changed."""
        if self._opened and _identity(os.fstat(self.descriptor())) != _identity(self._opened):
            raise _changed()

    def check_unchanged(self) -> None:
        """Raises also if the path leads elsewhere now, or an edit was followed by setting the file's time back."""
        if not self._location.exists():
            raise _changed()
        now, then = self._location.stat(), self._opened
        if then and (_identity(now) != _identity(then) or now.st_ctime_ns != then.st_ctime_ns):
            raise _changed()

    def read(self, start: int, count: int) -> bytes:
        """Fewer bytes where the file ends."""
        return b"".join(self.blocks(range(start, start + count)))

    def blocks(self, span: range) -> Iterator[bytes]:
        position, stop = span.start, min(span.stop, self.size)
        while position < stop and (block := _read_at(self.descriptor(), min(_BLOCK_BYTES, stop - position), position)):
            position += len(block)
            yield block

    def stream(self, start: int = 0) -> io.BufferedReader:
        """A file object with a position of its own."""
        return io.BufferedReader(_Cursor(self, start), 1 << 16)


class _Cursor(io.RawIOBase):
    def __init__(self, file: SourceFile, position: int) -> None:
        self._file, self._position = file, position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._file.size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(self._position, min(len(buffer), _BLOCK_BYTES))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _read_at(descriptor: int, count: int, position: int) -> bytes:
    if os.name != "nt":
        return os.pread(descriptor, count, position)
    os.lseek(descriptor, position, os.SEEK_SET)  # Windows has no pread, and no fork that would share the position
    return os.read(descriptor, count)


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _changed() -> InputError:
    return InputError("it changed while it was being read. Run again when no other program is writing it.")
