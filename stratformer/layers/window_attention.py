"""Attention within windows, with contextual relative position tables."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from stratformer.layers.linear import INITIAL_STD
from stratformer.ops.attention.function import packed_attention
from stratformer.structures.hierarchy import Windows
from stratformer.structures.position import RelativePosition


@dataclass(frozen=True)
class PositionBins:
    """On each axis a difference d of positions falls into bin floor((d + offset) / step), clamped to 0..count-1."""

    count: int
    offset: float
    step: float


class WindowAttention(nn.Module):
    """The part of a block that mixes points. The block owns the projections before and after it."""

    def __init__(self, channels: int, heads: int, bins: PositionBins) -> None:
        super().__init__()
        self.bins = bins
        shape = bins.count, heads, channels // heads, 3
        self.query_table, self.key_table, self.value_table = (
            nn.Parameter(nn.init.trunc_normal_(torch.empty(shape), std=INITIAL_STD)) for _ in range(3)
        )

    def forward(self, qkv: Tensor, windows: Windows) -> Tensor:
        """[n, 3, heads, head size] -> [n, heads, head size]."""
        tables = self.query_table, self.key_table, self.value_table
        position = RelativePosition(windows.positions, windows.positions, self.bins.offset, self.bins.step, *tables)
        # Left to its default, the float becomes a symbol that torch.compile cannot share between checkpointed blocks.
        return packed_attention(qkv, windows.pattern, position, dropout=0.0)
