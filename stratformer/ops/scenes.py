"""Per-scene reductions and matrix products on rows laid end to end. None of them makes a GPU wait for the host."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.library import register_autograd, register_fake

from stratformer.ops.operators import operator

TILE_ROWS = 256


def scene_of_rows(offsets: Tensor, num_rows: int) -> Tensor:
    """The scene of each row, int64 [num_rows]."""
    rows = torch.arange(num_rows, device=offsets.device)
    return torch.searchsorted(offsets.long().contiguous(), rows, right=True) - 1


def reduce_rows(values: Tensor, group: Tensor, num_groups: int, reduce: str) -> Tensor:
    """The "sum", "mean", "amin" or "amax" of `values` [N, C] per group, [num_groups, C]; 0 for an empty group."""
    reduced = values.new_zeros(num_groups, values.shape[1])
    return reduced.scatter_reduce(0, group[:, None].expand_as(values), values, reduce, include_self=False)


@operator("scene_matmul", differentiable=True)
def scene_matmul(rows: Tensor, matrices: Tensor, offsets: Tensor) -> Tensor:
    """Multiply each of `rows` [N, D] by its own scene's matrix in `matrices` [scenes, D, Q], giving [N, Q]."""
    with torch.autocast(rows.device.type, enabled=False):
        if not rows.is_cpu:
            return tiled_matmul(rows, matrices, offsets)
        products = rows.new_empty(rows.shape[0], matrices.shape[2])
        for matrix, (start, end) in zip(matrices, pairwise(offsets.tolist()), strict=True):
            torch.mm(rows[start:end], matrix, out=products[start:end])
        return products


@operator("scene_outer", differentiable=True)
def scene_outer(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """Sum the outer products of the rows of `left` [N, D] and `right` [N, Q] per scene, giving [scenes, D, Q]."""
    with torch.autocast(left.device.type, enabled=False):
        if not left.is_cpu:
            return tiled_outer(left, right, offsets)
        sums = left.new_empty(offsets.shape[0] - 1, left.shape[1], right.shape[1])
        for total, (start, end) in zip(sums, pairwise(offsets.tolist()), strict=True):
            torch.mm(left[start:end].T, right[start:end], out=total)
        return sums


class _Tiles:
    """Rows regrouped into tiles that each lie in one scene, so that a batched product replaces a loop over scenes.

    A scene wastes less than one tile, so the number of tiles has a bound that is known without reading the offsets.
    """

    def __init__(self, offsets: Tensor, num_rows: int) -> None:
        offsets, num_scenes = offsets.long(), offsets.shape[0] - 1
        self.count = num_rows // TILE_ROWS + num_scenes
        first_tile = F.pad(((offsets.diff() + TILE_ROWS - 1) // TILE_ROWS).cumsum(0), (1, 0))
        self.scene = scene_of_rows(first_tile, self.count).clamp_max(num_scenes - 1)
        shift = first_tile * TILE_ROWS - offsets
        self.slot = torch.arange(num_rows, device=offsets.device) + shift[scene_of_rows(offsets, num_rows)]

    def fill(self, rows: Tensor) -> Tensor:
        slots = rows.new_zeros(self.count * TILE_ROWS, rows.shape[1])
        return slots.index_copy_(0, self.slot, rows).unflatten(0, (self.count, TILE_ROWS))


def tiled_matmul(rows: Tensor, matrices: Tensor, offsets: Tensor) -> Tensor:
    """`scene_matmul` for devices."""
    tiles = _Tiles(offsets, rows.shape[0])
    return torch.bmm(tiles.fill(rows), matrices[tiles.scene]).flatten(0, 1)[tiles.slot]


def tiled_outer(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """`scene_outer` for devices."""
    tiles = _Tiles(offsets, left.shape[0])
    sums = left.new_zeros(offsets.shape[0] - 1, left.shape[1], right.shape[1])
    return sums.index_add_(0, tiles.scene, torch.bmm(tiles.fill(left).mT, tiles.fill(right)))


@register_fake(scene_matmul)
def _(rows: Tensor, matrices: Tensor, offsets: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], matrices.shape[2])


@register_fake(scene_outer)
def _(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    return left.new_empty(offsets.shape[0] - 1, left.shape[1], right.shape[1])


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    rows, matrices, offsets = ctx.saved_tensors
    return scene_matmul(grad, matrices.mT, offsets), scene_outer(rows, grad, offsets), None


def _outer_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    left, right, offsets = ctx.saved_tensors
    return scene_matmul(right, grad.mT, offsets), scene_matmul(left, grad, offsets), None


register_autograd(scene_matmul, _matmul_backward, setup_context=_save_inputs)
register_autograd(scene_outer, _outer_backward, setup_context=_save_inputs)
