"""Farthest point sampling among rows that the network chose, with an output size known beforehand."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.library import register_fake

from stratformer.ops.operators import operator
from stratformer.ops.scenes import scene_of_rows
from stratformer.ops.spatial.sampling import farthest_point_sample


@operator("farthest_seeds")
def farthest_seeds(xyz: Tensor, offsets: Tensor, eligible: Tensor, count: int) -> Tensor:
    """Spread `count` seeds over the `eligible` [N] rows of each scene, starting at the first of them.

    Returns rows of `xyz` as int64 [scenes, count] in pick order, then -1 where a scene has run out of rows.
    """
    if not xyz.is_cpu:
        return stepwise_seeds(xyz, offsets, eligible, count)
    rows = eligible.nonzero().flatten()
    eligible_offsets = F.pad(eligible.cumsum(0), (1, 0))[offsets]
    counts = eligible_offsets.diff().clamp_max(count)
    picks = rows[farthest_point_sample(xyz[rows], eligible_offsets, counts)]
    return rows.new_full((len(counts), count), -1).masked_scatter_(torch.arange(count) < counts[:, None], picks)


@register_fake(farthest_seeds)
def _(xyz: Tensor, offsets: Tensor, eligible: Tensor, count: int) -> Tensor:
    return xyz.new_empty(offsets.shape[0] - 1, count, dtype=torch.int64)


def stepwise_seeds(xyz: Tensor, offsets: Tensor, eligible: Tensor, count: int) -> Tensor:
    """`farthest_seeds` for devices: all scenes pick at once, and the host reads no value."""
    num_rows, num_scenes = xyz.shape[0], offsets.shape[0] - 1
    scene, rows = scene_of_rows(offsets, num_rows), torch.arange(num_rows, device=xyz.device)
    xyz_and_spare = F.pad(xyz, (0, 0, 0, 1))
    gap = torch.where(eligible, torch.inf, -1.0).to(xyz.dtype)  # squared distance to the picks; -1 is out of the race
    seeds = rows.new_full((count, num_scenes), num_rows)
    for pick in seeds:
        widest = gap.new_zeros(num_scenes).scatter_reduce_(0, scene, gap, "amax")
        pick.scatter_reduce_(0, scene, torch.where(gap == widest[scene], rows, num_rows), "amin")
        picked = pick[scene]
        gap = torch.minimum(gap, (xyz - xyz_and_spare[picked]).square().sum(1)).masked_fill_(rows == picked, -1)
    return seeds.masked_fill_(seeds == num_rows, -1).T.contiguous()
