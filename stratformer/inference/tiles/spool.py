"""Rows set aside for later: in memory while they are few, on disk beyond that."""

import os
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np

_BYTES_IN_MEMORY = 16 << 20
ROWS_PER_PAGE = 500_000

Columns = dict[str, np.ndarray]  # of equal length, one of them called "row"


class Spool:
    """Pieces of a table, filed under integer keys. Nobody may write into their arrays.

    The file has no name, so the system removes it even when the process is killed. It is read, not mapped,
    because mapped pages count as the process's memory.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._pieces: dict[int, list[Columns | int]] = defaultdict(list)  # or their places in the file
        self.num_rows = self._num_bytes = 0

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        self._pieces.clear()
        if self._file is not None:
            with suppress(OSError):  # Flushing fails on a full disk, but nobody needs the content any more.
                self._file.close()

    def append(self, piece: Columns, key: int = 0) -> None:
        if not len(piece["row"]):
            return
        self.num_rows += len(piece["row"])
        self._num_bytes += sum(column.nbytes for column in piece.values())
        if self._num_bytes <= _BYTES_IN_MEMORY:
            self._pieces[key].append(piece)
            return
        self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        self._pieces[key].append(self._file.seek(0, os.SEEK_END))
        pickle.dump(piece, self._file, pickle.HIGHEST_PROTOCOL)

    def append_by_page(self, **columns: np.ndarray) -> None:
        """File the ascending rows under their page: `row // ROWS_PER_PAGE`."""
        if len(rows := columns["row"]):
            for page in range(rows[0] // ROWS_PER_PAGE, rows[-1] // ROWS_PER_PAGE + 1):
                start, stop = rows.searchsorted([page * ROWS_PER_PAGE, (page + 1) * ROWS_PER_PAGE])
                self.append({name: column[start:stop] for name, column in columns.items()}, page)

    def pieces(self, key: int = 0) -> Iterator[Columns]:
        """The key's pieces in the order they were added."""
        for piece in self._pieces[key]:
            if isinstance(piece, int):
                assert self._file is not None
                self._file.seek(piece)
                piece = pickle.load(self._file)
            yield piece

    def keys(self) -> list[int]:
        return sorted(self._pieces)
