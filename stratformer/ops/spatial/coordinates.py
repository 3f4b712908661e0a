"""Checks that turn a caller's coordinates and offsets into the host arrays that the geometry code trusts."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from stratformer.errors import InputError

MAX_ROWS = 2**31 - 1
_MAX_REACH = 1e150  # Beyond it a squared distance would overflow.


def host_points(xyz: Any, name: str = "xyz") -> np.ndarray:
    """Contiguous, finite float64 [N, 3] coordinates."""
    points = _host_array(xyz)
    if points.ndim != 2 or points.shape[1] != 3 or points.dtype.kind not in "fiu":
        raise InputError(f"{name} must hold numbers in shape [N, 3], got {points.dtype} {list(points.shape)}")
    if len(points) > MAX_ROWS:
        raise InputError(f"{name} has {len(points)} rows; split it into parts of at most {MAX_ROWS}")
    reach = max(-float(points.min(initial=0)), float(points.max(initial=0)))
    if not np.isfinite(reach):
        bad = np.flatnonzero(~np.isfinite(points).all(axis=1))
        raise InputError(f"{name} has {len(bad)} rows that are not finite, the first at row {bad[0]}; remove them")
    if reach > _MAX_REACH:
        raise InputError(f"{name} holds a coordinate of magnitude {reach:g}, too large to square; remove that point")
    return np.ascontiguousarray(points, dtype=np.float64)


def host_cells(cells: Any, side: int = 2**62) -> np.ndarray:
    """Contiguous int64 [N, 3] voxel numbers, each at least 0 and below `side`."""
    array = _host_array(cells)
    if array.ndim != 2 or array.shape[1] != 3 or array.dtype.kind not in "iu":
        raise InputError(f"cells must hold integers in shape [N, 3], got {array.dtype} {list(array.shape)}")
    if array.min(initial=0) < 0 or array.max(initial=0) >= side:
        raise InputError(
            f"cells must lie in 0..{side - 1}, got {array.min()}..{array.max()}; "
            "count them from the scene's lowest corner, and remove far outliers"
        )
    return np.ascontiguousarray(array, dtype=np.int64)


def host_integers(values: Any, name: str) -> np.ndarray:
    """A contiguous int64 vector."""
    array = _host_array(values)
    if array.ndim != 1 or (array.dtype.kind not in "iu" and array.size):
        raise InputError(f"{name} must be a vector of integers, got {array.dtype} {list(array.shape)}")
    return np.array(array, dtype=np.int64)


def host_offsets(offsets: Any, rows: int, name: str = "offsets") -> np.ndarray:
    """int64 offsets that rise from 0 to `rows`."""
    array = host_integers(offsets, name)
    if len(array) == 0 or array[0] != 0 or array[-1] != rows or (array[1:] < array[:-1]).any():
        shown = np.array2string(array, threshold=12, separator=", ")
        raise InputError(f"{name} must start at 0, never fall, and end at the number of rows ({rows}), got {shown}")
    return array


def offsets_of(counts: np.ndarray) -> np.ndarray:
    """The offsets of consecutive sets of the given sizes."""
    offsets = np.zeros(len(counts) + 1, dtype=np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def _host_array(values: Any) -> np.ndarray:
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    values = values.detach().cpu()
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
