"""Exact farthest point sampling."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stratformer.errors import InputError
from stratformer.ops.spatial.coordinates import host_integers, host_offsets, host_points
from stratformer.ops.spatial.point_tree import PointTree


def farthest_point_sample(xyz: Tensor, offsets: Tensor, counts: Tensor | Sequence[int]) -> Tensor:
    """Pick `counts[b]` points of each scene b: its first row, then always the point farthest from all picks so far.

    The lowest row wins a tie and no row is picked twice. The work is done on the CPU, in float64.

    Args:
        xyz: [N, 3], finite, on any device.
        offsets: [scenes + 1], from 0 to N.
        counts: [scenes], none above its scene's size.

    Returns:
        int64 rows of `xyz` on its device, scene after scene, in pick order.
    """
    points = host_points(xyz)
    bounds = host_offsets(offsets, len(points))
    picks = PointTree(points, bounds).farthest(checked_counts(counts, bounds))
    return torch.from_numpy(picks).to(getattr(xyz, "device", "cpu"))


def checked_counts(counts: Tensor | Sequence[int], offsets: np.ndarray) -> np.ndarray:
    """One int64 count per scene, each between 0 and the scene's size."""
    wanted, sizes = host_integers(counts, "counts"), np.diff(offsets)
    if len(wanted) != len(sizes):
        raise InputError(f"counts must have one entry for each of the {len(sizes)} scenes, got {len(wanted)}")
    for scene in np.flatnonzero((wanted < 0) | (wanted > sizes)):
        raise InputError(f"cannot pick {wanted[scene]} points from scene {scene}, which has {sizes[scene]}")
    return wanted
