"""One step of the decoder, and the position encoding that it reads."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stratformer.ops.attention.function import sparse_attention
from stratformer.ops.scenes import reduce_rows
from stratformer.structures.pattern import AttentionPattern


class Queries(NamedTuple):
    """The `content` and the fixed `position` of the queries, each [B x Q, D]."""

    content: Tensor
    position: Tensor


class Pairs(NamedTuple):
    """Which queries attend to which keys: a pattern with one group per scene, and a flag per pair."""

    pattern: AttentionPattern
    mask: Tensor


def mlp(in_channels: int, hidden: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(in_channels, hidden), nn.ReLU(), nn.Linear(hidden, out_channels))


class FourierPositions(nn.Module):
    """Sines, then cosines, of fixed random projections of coordinates in some `unit` (None: the scene's box)."""

    frequencies: Tensor

    def __init__(self, width: int, scale: float, unit: float | None) -> None:
        super().__init__()
        self.unit = unit
        self.register_buffer("frequencies", scale * torch.randn(3, width // 2))

    def forward(self, xyz: Tensor, scene: Tensor, num_scenes: int, rows: Tensor | None = None) -> Tensor:
        """Encode `xyz` [n, 3], or only its `rows`, relative to each scene's minimum: [n or rows, width]."""
        low = reduce_rows(xyz, scene, num_scenes, "amin")
        if self.unit is None:
            extent = reduce_rows(xyz, scene, num_scenes, "amax") - low
            scaled = (xyz - low[scene]) / torch.where(extent > 0, extent, 1)[scene]
        else:
            scaled = (xyz - low[scene]) / self.unit
        scaled = scaled if rows is None else scaled[rows]
        with torch.autocast(xyz.device.type, enabled=False):
            angles = 2 * math.pi * scaled.to(self.frequencies.dtype) @ self.frequencies
        return torch.cat([angles.sin(), angles.cos()], dim=-1)


class MultiheadAttention(nn.Module):
    """Standard multi-head attention from the rows of `queries` [B x Q, D] to those of `keys` and `values` [n, D]."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        for linear in (self.query, self.key, self.value, self.out):
            # Xavier's bound for the [3D, D] matrix in which torch's own module stacks the three input maps.
            nn.init.xavier_uniform_(linear.weight, gain=1.0 if linear is self.out else math.sqrt(0.5))
            nn.init.zeros_(linear.bias)

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, pairs: Pairs) -> Tensor:
        q, k, v = (x.unflatten(1, (self.heads, -1)) for x in (self.query(queries), self.key(keys), self.value(values)))
        dropout = self.dropout if self.training else 0.0
        return self.out(sparse_attention(q, k, v, pairs.pattern, mask=pairs.mask, dropout=dropout).flatten(1))


class DecoderLayer(nn.Module):
    """Queries read one level of the backbone, then each other, and pass a feed-forward network."""

    def __init__(self, channels: int, width: int, heads: int, feedforward: int, dropout: float, pre_norm: bool) -> None:
        super().__init__()
        self.pre_norm = pre_norm
        self.source = nn.Linear(channels, width)
        self.cross_attention = MultiheadAttention(width, heads, dropout)
        self.self_attention = MultiheadAttention(width, heads, dropout)
        widen, narrow = nn.Linear(width, feedforward), nn.Linear(feedforward, width)
        nn.init.xavier_uniform_(widen.weight)
        nn.init.xavier_uniform_(narrow.weight)
        self.feedforward = nn.Sequential(widen, nn.ReLU(), nn.Dropout(dropout), narrow)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.dropout = nn.Dropout(dropout)

    def forward(
        self,
        queries: Queries,
        features: Tensor,
        encoded_xyz: Tensor,
        embedding: Tensor | None,
        seen: Pairs,
        peers: Pairs,
    ) -> Tensor:
        """The queries' new content, given a level's `features` [n, C], `encoded_xyz` [n, D] and `embedding` [D]."""
        content, position = queries
        source = self.source(features) if embedding is None else self.source(features) + embedding
        branches: tuple[Callable[[Tensor], Tensor], ...] = (
            lambda x: self.cross_attention(x + position, source + encoded_xyz, source, seen),
            lambda x: self.self_attention(x + position, x + position, x, peers),
            self.feedforward,
        )
        for branch, norm in zip(branches, self.norms, strict=True):
            if self.pre_norm:
                content = content + self.dropout(branch(norm(content)))
            else:
                content = norm(content + self.dropout(branch(content)))
        return content
