"""Space-filling curves over voxels, and the patches of attention that are cut from them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch

from stratformer.errors import InputError
from stratformer.ops import native
from stratformer.ops.spatial.coordinates import host_cells, host_integers, host_offsets, offsets_of
from stratformer.structures.pattern import AttentionPattern

CURVES = ("z", "z-trans", "hilbert", "hilbert-trans")
MAX_DEPTH = 21  # Three axes of this many bits fill an int64.


def curve_codes(cells: np.ndarray, curve: str, depth: int) -> np.ndarray:
    """int64 [N]: the place of each of `cells` [N, 3] along a curve that fills a cube of side 2 ** depth."""
    if curve not in CURVES:
        raise InputError(f"curve must be one of {', '.join(CURVES)}, got {curve!r}")
    if not 0 <= depth <= MAX_DEPTH:
        raise InputError(f"a curve spans at most 2^{MAX_DEPTH} voxels, got 2^{depth}; use larger voxels or tiles")
    cells, form = host_cells(cells, 2**depth), (curve.startswith("hilbert"), curve.endswith("trans"), depth)
    if not native.available():
        return _plain_codes(cells, *form)
    codes = np.empty(len(cells), dtype=np.int64)
    native.call("sf_curve_codes", cells, len(cells), *form, codes)
    return codes


def curve_order(cells: np.ndarray, offsets: np.ndarray, curve: str, depths: Sequence[int]) -> np.ndarray:
    """int64 [N]: the rows of each scene in turn, by rising code on a curve of that scene's depth."""
    order = np.empty(len(cells), dtype=np.int64)
    for (begin, end), depth in zip(pairwise(host_offsets(offsets, len(cells))), depths, strict=True):
        order[begin:end] = begin + np.argsort(curve_codes(cells[begin:end], curve, int(depth)), kind="stable")
    return order


def patch_pattern(order: np.ndarray, offsets: np.ndarray, patch_size: int) -> AttentionPattern:
    """Cut each scene's rows in `order` into groups of `patch_size`.

    A shorter last group attends to the scene's last `patch_size` rows, so nothing is padded.
    """
    if patch_size < 1:
        raise InputError(f"patch_size must be at least 1, got {patch_size}")
    order = host_integers(order, "order")
    offsets = host_offsets(offsets, len(order))
    patches = -(-np.diff(offsets) // patch_size)
    scene = np.repeat(np.arange(len(patches)), patches)
    begins = offsets[scene] + (np.arange(len(scene)) - offsets_of(patches)[scene]) * patch_size
    ends = np.minimum(begins + patch_size, offsets[scene + 1])
    key_counts = np.minimum(patch_size, ends - offsets[scene])
    key_offsets = offsets_of(key_counts)
    key_rows = order[np.arange(key_offsets[-1]) + np.repeat(ends - key_offsets[1:], key_counts)]
    query_offsets, queries, key_starts, keys = map(
        torch.from_numpy, (offsets_of(ends - begins), order, key_offsets, key_rows)
    )
    return AttentionPattern(query_offsets, queries, key_starts, keys, len(order), len(order))._counted()


def _plain_codes(cells: np.ndarray, hilbert: bool, transposed: bool, depth: int) -> np.ndarray:
    axes = cells.T[[1, 0, 2] if transposed else [0, 1, 2]]
    for bit in reversed(range(depth if hilbert else 0)):  # Skilling's transform (AIP Conf. Proc. 707, 2004)
        below = (1 << bit) - 1
        for axis in axes:
            is_set = (axis >> bit) & 1
            exchanged = (axes[0] ^ axis) & below * (1 - is_set)
            axes[0] ^= exchanged | below * is_set
            axis ^= exchanged
    codes = np.zeros(len(cells), dtype=np.int64)
    for bit in range(depth):
        for place, axis in enumerate(axes[::-1]):
            codes |= ((axis >> bit) & 1) << (3 * bit + place)
    for shift in (1, 2, 4, 8, 16, 32) if hilbert else ():
        codes ^= codes >> shift
    return codes
