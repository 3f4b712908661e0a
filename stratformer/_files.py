"""Writing files so that nothing of the user's is lost, and no crash, signal or full disk leaves half of one."""

import hashlib
import json
import os
import shutil
import signal
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from stratformer.errors import InputError

PathLike = str | os.PathLike[str]

# Hold this to read .npy or .npz. NumPy parses their headers with `ast`, which in Python 3.11.7
# now and then raises SystemError if two threads use it.
NPY_LOCK = threading.Lock()

_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_unfinished: set[Path] = set()


def check_output(path: PathLike, overwrite: bool = False, flag: str = "--overwrite") -> None:
    """Refuse a file that a user names as an output, if it exists or cannot be written. Call this before any work."""
    if os.path.isdir(path):
        raise InputError(f"The output {path} is a folder. Name a file.")
    if os.path.lexists(path) and not overwrite:
        raise InputError(f"The output {path} exists already. Choose another, or pass {flag} to replace it.")
    check_folder(Path(path).parent)


def check_folder(folder: PathLike) -> None:
    """Refuse an output folder in which no file can be made. It need not exist yet, and is not created."""
    existing = next(path for path in (Path(folder), *Path(folder).parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=existing, prefix=".").close()
    except OSError as error:
        raise InputError(f"The output folder {folder} cannot be written: {error.strerror}. Choose another.") from error


@contextmanager
def atomic_path(path: PathLike, before_replace: Callable[[Path], object] | None = None) -> Iterator[Path]:
    """Yield a hidden sibling of `path` to write; it replaces `path`, with its permissions, if no error ends the block.

    The sibling ends in `.partial`, so that no search for finished files finds one left by SIGKILL.

    Args:
        before_replace: gets the finished sibling at the last moment, and may raise to keep `path` as it is.
    """
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name[:48]}.{uuid.uuid4().hex[:8]}.partial")
    with _removed_at_the_end(partial):
        if target.exists():  # What is private must not be readable while it is written either.
            partial.touch(target.stat().st_mode & 0o777 | 0o600)
        with interruptible():
            yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        if before_replace is not None:
            before_replace(partial)
        _copy_permissions(target, partial)
        os.replace(partial, target)


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8")


def stamp_of(path: PathLike) -> tuple[int, ...]:
    """The change time catches an edit that kept the size and restored the modification time, as `cp -p` does."""
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def digest(content: Any) -> str:
    """A short name for plain data."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:16]


def remove_unfinished() -> None:
    """Delete the files that any thread is writing. For a process that is about to end without unwinding."""
    for path in list(_unfinished):
        with suppress(OSError):
            path.unlink()


@contextmanager
def interruptible() -> Iterator[None]:
    """Make Ctrl-C end the block as a KeyboardInterrupt, though a library such as lazrs turns it into another error."""
    previous, interrupts = signal.getsignal(signal.SIGINT), []

    def note(number: int, frame: Any) -> None:
        try:
            previous(number, frame)  # type: ignore[misc, operator]
        except KeyboardInterrupt as interrupt:
            interrupts.append(interrupt)
            raise

    try:
        with handling([signal.SIGINT] if callable(previous) else [], note):
            yield
    finally:
        if interrupts:
            raise interrupts[0] from None


@contextmanager
def _removed_at_the_end(partial: Path) -> Iterator[None]:
    def end(number: int, _frame: Any) -> None:
        remove_unfinished()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    # A program that handles these signals itself, as training does, stops in its own way.
    with handling([number for number in _ENDING_SIGNALS if signal.getsignal(number) == signal.SIG_DFL], end):
        _unfinished.add(partial)
        try:
            yield
        finally:
            partial.unlink(missing_ok=True)
            _unfinished.discard(partial)


@contextmanager
def handling(numbers: list[signal.Signals], handler: Callable[[int, Any], object]) -> Iterator[None]:
    """Install a signal handler for the block. Only the main thread can, so elsewhere this does nothing."""
    allowed = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if allowed}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


def _copy_permissions(old: Path, new: Path) -> None:
    with suppress(OSError):  # There may be no old file, and some file systems have no permissions.
        shutil.copymode(old, new)
        if hasattr(os, "chown"):
            os.chown(new, -1, old.stat().st_gid)
            os.chown(new, old.stat().st_uid, -1)  # Only root may do this.
