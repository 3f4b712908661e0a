"""Keeps a network's answers on disk, so that the jobs of a sweep over post-processing run it only once."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from pathlib import Path

from stratformer._files import atomic_path


class OutputFolder(MutableMapping[str, bytes]):
    """A file per key. Any number of processes may share it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __getitem__(self, key: str) -> bytes:
        try:
            return (self._folder / key).read_bytes()
        except FileNotFoundError:
            raise KeyError(key) from None

    def __setitem__(self, key: str, value: bytes) -> None:
        with atomic_path(self._folder / key) as partial:
            partial.write_bytes(value)

    def __delitem__(self, key: str) -> None:
        (self._folder / key).unlink()

    def __iter__(self) -> Iterator[str]:
        return (path.name for path in self._folder.glob("[!.]*"))

    def __len__(self) -> int:
        return sum(1 for _ in self)
