"""Attention in fixed-size patches along a space-filling curve, with a learned bias for each pair.

It replaces the backbone's pattern and attention without changing the package; `curve_patches.yaml` names both.
"""

import torch
from torch import Tensor, nn

from stratformer.geometry import LevelPoints, Windows
from stratformer.layers import PositionBins
from stratformer.ops import AttentionPattern, sparse_attention

BITS_PER_AXIS = 16


class CurvePatches:
    """Sorts each scene along a Z-order curve and cuts it into patches, shifted by half a patch in every other block."""

    def __init__(self, patch_size: int = 32) -> None:
        self.patch_size = patch_size

    def __call__(self, points: LevelPoints) -> list[Windows]:
        sizes, rows = points.offsets.diff(), len(points.xyz)
        starts = points.offsets[:-1].repeat_interleave(sizes)
        scenes = points.xyz.split(sizes.tolist())
        order = starts + torch.cat([z_order(xyz, points.voxel_size) for xyz in scenes])
        place = torch.arange(rows) - starts  # along the scene's own curve, so that no patch spans two scenes

        windows = []
        for shift in (0, self.patch_size // 2):
            opens_patch = ((place + shift) % self.patch_size == 0) | (place == 0)
            offsets = torch.cat([opens_patch.nonzero()[:, 0], torch.tensor([rows])])
            pattern = AttentionPattern.from_groups(offsets, order, offsets, order, rows, rows)
            query, key = pattern.pairs()
            displacement = (points.xyz[query] - points.xyz[key]) / points.voxel_size
            windows.append(Windows(pattern, points.xyz, pair_features=displacement))
        return windows


def z_order(xyz: Tensor, cell_size: float) -> Tensor:
    """The permutation that sorts points by the interleaved bits of their cells."""
    if len(xyz) == 0:
        return torch.empty(0, dtype=torch.int64)
    cells = ((xyz - xyz.amin(dim=0)) / cell_size).clamp(max=2**BITS_PER_AXIS - 1).long()
    bits = torch.arange(BITS_PER_AXIS)
    codes = ((cells[..., None] >> bits) & 1) << (3 * bits + torch.arange(3)[:, None])
    return codes.sum(dim=(1, 2)).argsort(stable=True)


class PairBiasAttention(nn.Module):
    """In place of the position tables, a small network turns each pair's displacement into a bias for each head."""

    def __init__(self, channels: int, heads: int, bins: PositionBins, hidden: int = 16) -> None:
        super().__init__()
        self.bias = nn.Sequential(nn.Linear(3, hidden), nn.ReLU(), nn.Linear(hidden, heads, bias=False))

    def forward(self, qkv: Tensor, windows: Windows) -> Tensor:
        q, k, v = qkv.unbind(dim=1)
        return sparse_attention(q, k, v, windows.pattern, bias=self.bias(windows.pair_features))
