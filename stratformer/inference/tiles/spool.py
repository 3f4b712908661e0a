"""Records set aside for later: in memory while they are few, on disk beyond that."""

from __future__ import annotations

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

_BYTES_IN_MEMORY = 16 << 20
ROWS_PER_PAGE = 500_000


class Spool:
    """Pieces of a structured array, filed under integer keys.

    The file has no name, so the system removes it even when the process is killed. It is read, not mapped,
    because mapped pages count as the process's memory.
    """

    def __init__(self, folder: Path | None) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY, dir=None if folder is None else str(folder))  # noqa: SIM115
        self._pieces: dict[int, list[tuple[int, int, np.dtype]]] = defaultdict(list)
        self.num_records = 0

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        try:
            self._file.close()
        except OSError:  # Flushing fails on a full disk, but nobody needs the content any more.
            self._pieces.clear()

    def append(self, records: np.ndarray, key: int = 0) -> None:
        if len(records):
            self._pieces[key].append((self._file.seek(0, os.SEEK_END), records.nbytes, records.dtype))
            self._file.write(np.ascontiguousarray(records).view(np.uint8).data)
            self.num_records += len(records)

    def append_by_page(self, records: np.ndarray) -> None:
        """File records, whose field `row` ascends, under their page: `row // ROWS_PER_PAGE`."""
        pages, starts = np.unique(records["row"] // ROWS_PER_PAGE, return_index=True)
        for page, piece in zip(pages, np.split(records, starts[1:]), strict=False):
            self.append(piece, int(page))

    def pieces(self, key: int = 0) -> Iterator[np.ndarray]:
        """The key's pieces in the order they were added; read-only."""
        for offset, num_bytes, dtype in self._pieces[key]:
            self._file.seek(offset)
            yield np.frombuffer(self._file.read(num_bytes), dtype)

    def keys(self) -> list[int]:
        return sorted(self._pieces)


def records(**columns: np.ndarray) -> np.ndarray:
    """One structured array from columns of equal length."""
    dtype = np.dtype([(name, column.dtype, column.shape[1:]) for name, column in columns.items()])
    table = np.empty(len(next(iter(columns.values()))), dtype)
    for name, column in columns.items():
        table[name] = column
    return table
