"""The transformer block of the backbone."""

import torch
from torch import Tensor, nn

from stratformer.layers.linear import Linear, NormLinear
from stratformer.ops.fused.dense import residual_mlp
from stratformer.structures.hierarchy import Windows

MLP_RATIO = 4


class ResidualMlp(nn.Module):
    """x + row_scale * Linear(GELU(Linear(LayerNorm(x))))."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels)
        self.expand = Linear(channels, MLP_RATIO * channels)
        self.reduce = Linear(MLP_RATIO * channels, channels)

    def forward(self, features: Tensor, row_scale: Tensor | None = None) -> Tensor:
        norm, expand, reduce = ((layer.weight, layer.bias) for layer in (self.norm, self.expand, self.reduce))
        return residual_mlp(features, norm, expand, reduce, row_scale)


class WindowBlock(nn.Module):
    """Attention, then an MLP, each after a LayerNorm and on a residual branch.

    Args:
        attention: maps (qkv [n, 3, heads, head size], windows) to [n, heads, head size].
        drop_path: the probability, in training, that a point skips a branch.
    """

    def __init__(self, channels: int, heads: int, attention: nn.Module, drop_path: float = 0.0) -> None:
        super().__init__()
        self.heads, self.drop_path = heads, drop_path
        self.qkv = NormLinear(channels, 3 * channels)
        self.attention = attention
        self.projection = Linear(channels, channels)
        self.mlp = ResidualMlp(channels)

    def forward(self, features: Tensor, windows: Windows) -> Tensor:
        """[n, channels] -> [n, channels]."""
        rate = self.drop_path if self.training else 0
        mixed = self.attention(self.qkv(features).unflatten(1, (3, self.heads, -1)), windows)
        features = self.projection(mixed.flatten(1), residual=features, row_scale=survival(features, rate))
        return self.mlp(features, row_scale=survival(features, rate))


def survival(features: Tensor, rate: float) -> Tensor | None:
    """Per row: 0 where a branch is dropped, elsewhere the factor that keeps its expectation."""
    return (torch.rand(features.shape[0], device=features.device) >= rate) / (1 - rate) if rate else None
