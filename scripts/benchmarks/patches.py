"""The two ops of the serialised backbones, forward plus backward, beside what torch offers.

python scripts/benchmarks/patches.py [--points 80000] [--device cuda]

Attention runs on one patch of 1,024 x 1,024 per 5,000 points. The convolution runs on the standard room's levels at
PTv3's widths; its baseline gets its pair lists from outside the timing.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from harness import Comparison, print_table, room, time_in_turns
from torch import Tensor

from stratformer.ops import AttentionPattern, curve_order, grid_pool, sparse_attention, sparse_conv, voxel_neighbours

PATCH, HEADS, VOXEL, WIDTHS = 1024, 4, 0.04, (32, 64, 128, 256, 512)
Method = tuple[Callable[..., Tensor], Sequence[Tensor], Tensor]  # a function, its inputs and its result's gradient


def _differentiate(function: Callable[..., Tensor], inputs: Sequence[Tensor], upstream: Tensor) -> Tensor:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*leaves)
    torch.autograd.grad(out, leaves, upstream)
    return out.detach()


def _timed(work: str, name: str, ours: Method, theirs: Method) -> Comparison:
    times = time_in_turns({"ours": partial(_differentiate, *ours), name: partial(_differentiate, *theirs)}, rounds=3)
    return Comparison(work, name, times["ours"], times[name], "ms")


def _attention(groups: int, width: int, device: str) -> Comparison:
    def heads_first(rows: Tensor) -> Tensor:
        return rows.unflatten(0, (groups, PATCH)).transpose(1, 2).contiguous()

    offsets = torch.arange(groups + 1) * PATCH
    attend = partial(sparse_attention, pattern=AttentionPattern.from_offsets(offsets, offsets).to(device))
    *qkv, upstream = torch.randn(4, groups * PATCH, HEADS, width, device=device)
    theirs: Method = F.scaled_dot_product_attention, list(map(heads_first, qkv)), heads_first(upstream)
    torch.testing.assert_close(heads_first(attend(*qkv)), theirs[0](*theirs[1]), atol=1e-3, rtol=1e-3)
    return _timed(f"{groups} patches, heads of {width}", "SDPA", (attend, qkv, upstream), theirs)


def _convolution(table: Tensor, width: int) -> Comparison:
    targets = [(column >= 0).nonzero()[:, 0] for column in table.T]
    sources = [column[rows].long() for column, rows in zip(table.T, targets, strict=True)]

    def ours(x: Tensor, weight: Tensor) -> Tensor:
        return sparse_conv(x, table, weight)

    def theirs(x: Tensor, matrices: Tensor) -> Tensor:
        y = torch.zeros_like(x)
        for into, out_of, matrix in zip(targets, sources, matrices.unbind(), strict=True):
            y.index_add_(0, into, x.index_select(0, out_of) @ matrix)
        return y

    x, upstream = torch.randn(2, len(table), width, device=table.device)
    weight = torch.randn(width, 3, 3, 3, width, device=table.device) / width
    matrices = weight.flatten(1, 3).permute(1, 2, 0).contiguous()
    torch.testing.assert_close(ours(x, weight), theirs(x, matrices), atol=1e-3, rtol=1e-3)
    work = f"convolution, {len(table):,} voxels of {width} channels"
    return _timed(work, "gather, matmul, scatter", (ours, (x, weight), upstream), (theirs, (x, matrices), upstream))


def compare(points: int = 80_000, device: str = "cpu") -> list[Comparison]:
    torch.manual_seed(0)
    rows = [_attention(max(1, points // 5000), width, device) for width in (16, 18, 64)]
    cells = np.floor(room(points)[0].numpy() / VOXEL).astype(np.int64)
    cells, offsets = cells - cells.min(axis=0), np.array([0, points])
    for level, width in enumerate(WIDTHS):
        cells, offsets, *_ = grid_pool(cells, offsets, stride=2 if level else 1)
        cells = cells[curve_order(cells, offsets, "z", [16])]
        rows.append(_convolution(torch.from_numpy(voxel_neighbours(cells, offsets)).to(device), width))
    levels = rows[-len(WIDTHS) :]
    ours, theirs = sum(row.ours for row in levels), sum(row.baseline for row in levels)
    return [*rows, Comparison("convolution, all five levels", levels[0].baseline_name, ours, theirs, "ms")]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--points", type=int, default=80_000)
    parser.add_argument("--device", default="cpu")
    print_table(compare(**vars(parser.parse_args())))
