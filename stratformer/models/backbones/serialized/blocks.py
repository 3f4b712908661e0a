"""The parts of the serialised networks. Rows are a level's voxels."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from stratformer.layers.block import MLP_RATIO, survival
from stratformer.layers.convolution import SparseConv
from stratformer.layers.linear import INITIAL_STD
from stratformer.models.backbones.serialized.geometry import GridLevel
from stratformer.models.backbones.serialized.variants import Variant
from stratformer.ops.attention.function import packed_attention
from stratformer.ops.fused.dense import Affine, fused_linear, normalise, residual_mlp
from stratformer.ops.fused.pooling import neighbour_max
from stratformer.ops.rotary import rotate_qk
from stratformer.structures.pattern import AttentionPattern
from stratformer.structures.position import RelativePosition


class Projection(nn.Module):
    """GELU(Norm(Linear(x))). Given the `children` of a coarser level, their maximum comes before the norm."""

    def __init__(self, in_channels: int, out_channels: int, norm: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.linear, self.norm = nn.Linear(in_channels, out_channels), norm(out_channels)

    def forward(self, features: Tensor, children: Tensor | None = None) -> Tensor:
        features = fused_linear(features, *_affine(self.linear))
        return normalise(features if children is None else neighbour_max(features, children), self.norm, gelu=True)


class ConvStem(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, size: int, norm: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.conv, self.norm = SparseConv(in_channels, out_channels, size, bias=False), norm(out_channels)

    def forward(self, features: Tensor, neighbours: Tensor) -> Tensor:
        return normalise(self.conv(features, neighbours), self.norm, gelu=True)


class LocalTerm(nn.Module):
    """residual + LayerNorm(Linear(Conv(x))): all that most variants know of positions."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = SparseConv(channels, channels)
        self.linear, self.norm = nn.Linear(channels, channels), nn.LayerNorm(channels)

    def forward(self, features: Tensor, neighbours: Tensor, residual: Tensor) -> Tensor:
        term = fused_linear(self.conv(features, neighbours), *_affine(self.linear))
        return normalise(term, self.norm, residual=residual)


class PatchTransformer(nn.Module):
    """Attention within patches, then an MLP, each after a LayerNorm and on a residual branch."""

    def __init__(
        self, channels: int, heads: int, variant: Variant, patch_size: int, layer_scale: float | None, drop_path: float
    ) -> None:
        super().__init__()
        self.heads, self.drop_path, self.rotary_base = heads, drop_path, variant.rotary_base
        self.attention_norm, self.mlp_norm = nn.LayerNorm(channels), nn.LayerNorm(channels)
        self.qkv, self.projection = nn.Linear(channels, 3 * channels), nn.Linear(channels, channels)
        self.expand, self.reduce = nn.Linear(channels, MLP_RATIO * channels), nn.Linear(MLP_RATIO * channels, channels)
        self.attention_gain, self.mlp_gain = (
            None if layer_scale is None else nn.Parameter(torch.full((channels,), layer_scale)) for _ in range(2)
        )
        self.reach = table_reach(patch_size)
        rows = 3 * (2 * self.reach + 1)
        self.table = nn.Parameter(INITIAL_STD * torch.randn(rows, heads)) if variant.position_table else None

    def forward(self, features: Tensor, patches: AttentionPattern, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The features after the attention, and after the MLP."""
        qkv = fused_linear(features, *_affine(self.qkv), norm=_affine(self.attention_norm))
        qkv = qkv.unflatten(1, (3, self.heads, -1))
        if self.rotary_base:
            qkv = rotate_qk(qkv, positions, self.rotary_base)
        position = None
        if self.table is not None:
            table = self.table.view(3, -1, self.heads).permute(1, 2, 0)
            position = RelativePosition(positions, positions, self.reach + 0.5, 1.0, bias_table=table)
        mixed = packed_attention(qkv, patches, position).flatten(1)
        projection, rate = _affine(self.projection, self.attention_gain), self.drop_path if self.training else 0
        features = fused_linear(mixed, *projection, residual=features, row_scale=survival(features, rate))
        mlp = _affine(self.mlp_norm), _affine(self.expand), _affine(self.reduce, self.mlp_gain)
        return features, residual_mlp(features, *mlp, survival(features, rate))


class Block(nn.Module):
    """A local term and a transformer. LitePT has only one of them, and a LayerNorm before a lone transformer."""

    def __init__(self, channels: int, convolves: bool, transformer: PatchTransformer | None, variant: Variant) -> None:
        super().__init__()
        self.local = LocalTerm(channels) if convolves else None
        self.norm = None if convolves else nn.LayerNorm(channels)
        self.transformer = transformer
        self.convolves_last_term = variant.convolves_last_term

    def forward(
        self, features: Tensor, convolved: Tensor, level: GridLevel, patches: AttentionPattern | None, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The new features, and what the next block convolves."""
        if self.local is not None:
            features = self.local(convolved, level.neighbours, features)
        if self.norm is not None:
            features = self.norm(features)
        if self.transformer is None:
            return features, features
        attended, features = self.transformer(features, patches, positions)
        return features, features - attended if self.convolves_last_term else features


def table_reach(patch_size: int) -> int:
    """The largest integer below 2 (4 K)^(1/3), which rounding must not lift at a perfect cube."""
    return math.ceil((32 * patch_size) ** (1 / 3) - 1e-9) - 1


def _affine(layer: nn.Linear | nn.LayerNorm, gain: Tensor | None = None) -> Affine:
    """A layer's weight and bias, with LayerScale folded in so that the fused kernels still apply."""
    return (layer.weight, layer.bias) if gain is None else (gain[:, None] * layer.weight, gain * layer.bias)
