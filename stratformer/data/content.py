"""Hashes that recognise a scan by its points, a file by its name, and a user's part by its code."""

import hashlib
import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np

# Coordinates are rounded to a thousandth, so that a copy in another format matches. Scanners round too, and the odd
# offset keeps their values off the boundaries.
_STEPS_PER_UNIT, _OFFSET = 1000, 0.5 + 1 / 997
SAME_SCAN = 0.98  # of the smaller one's points; a copy as text loses a few to rounding
_Scan = TypeVar("_Scan")
_HASHED = "sha256:"


class ContentHash:
    """Takes a scan's coordinates chunk by chunk, in any order.

    Attributes:
        sketch: the least hashes of single points, rising. Scans that share points share these too (MinHash).
    """

    def __init__(self, sketch_size: int = 128) -> None:
        self.sketch = np.empty(0, np.uint64)
        self._size, self._points, self._sum = sketch_size, 0, 0

    def add(self, xyz: np.ndarray) -> None:
        hashes, finite = np.zeros(len(xyz), np.uint64), np.ones(len(xyz), bool)
        for axis in xyz.T:
            finite &= np.isfinite(axis)
            with np.errstate(over="ignore", invalid="ignore"):
                hashes = _mixed(hashes ^ np.floor(axis * _STEPS_PER_UNIT + _OFFSET).view(np.uint64))
        hashes = hashes[finite]
        self._points, self._sum = self._points + len(hashes), (self._sum + int(hashes.sum())) % 2**64
        if len(hashes) > 4 * self._size:
            hashes = np.partition(hashes, 4 * self._size)[: 4 * self._size]
        self.sketch = np.union1d(self.sketch, hashes)[: self._size]

    @property
    def digest(self) -> str:
        return hashlib.sha256(f"{self._points} {self._sum}".encode()).hexdigest()[:32]


def _mixed(values: np.ndarray) -> np.ndarray:
    """SplitMix64."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


def shared_points(
    ours: Mapping[_Scan, np.ndarray], theirs: Mapping[_Scan, np.ndarray]
) -> Iterator[tuple[_Scan, _Scan, int, float]]:
    """Yields the scans whose sketches have hashes in common, how many, and the share of the smaller one."""
    from scipy.sparse import csr_array

    scans, sketches = [*ours, *theirs], [*ours.values(), *theirs.values()]
    known, columns = np.unique(np.concatenate([np.empty(0, np.uint64), *sketches]), return_inverse=True)
    starts = np.cumsum([0, *map(len, sketches)])
    table = csr_array((np.ones(len(columns), np.int32), columns, starts), (len(scans), len(known)))
    common = (table[: len(ours)] @ table[len(ours) :].T).tocoo()
    for row, column, count in sorted(zip(common.row, common.col + len(ours), common.data.tolist(), strict=True)):
        limit = min(sketches[row][-1], sketches[column][-1])  # above it, one of the sketches says nothing
        yield scans[row], scans[column], count, count / min((sketches[at] <= limit).sum() for at in (row, column))


def name_hash(name: str) -> str:
    """What a checkpoint keeps in place of a file's name. A hash stays as it is."""
    hashed = hashlib.sha256(name.encode("utf-8", "surrogateescape")).hexdigest()
    return name if is_name_hash(name) else _HASHED + hashed[:24]


def is_name_hash(name: str) -> bool:
    return name.startswith(_HASHED)


def code_hash(part: type) -> str:
    """Changes when the file that defines `part` is edited."""
    try:
        return hashlib.sha256(Path(inspect.getfile(part)).read_bytes()).hexdigest()
    except (OSError, TypeError):  # It was typed into a notebook, where it may change at any time.
        return str(id(part))
