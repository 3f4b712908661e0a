"""Normalisation of the rows of a packed batch."""

from __future__ import annotations

from torch import Tensor, nn
from torch.nn import functional as F

from stratformer.errors import InputError


class PointBatchNorm(nn.BatchNorm1d):
    """BatchNorm on [N, C]. Fewer than two rows have no variance, so they use the running statistics and leave them."""

    def forward(self, features: Tensor) -> Tensor:
        if features.shape[0] > 1:
            return super().forward(features)
        return F.batch_norm(features, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)


def point_norm(kind: str, channels: int, momentum: float = 0.1) -> nn.Module:
    """A "batch" or "layer" norm. The statistics of a batch of one or two crops hide what those crops have in common."""
    if kind not in ("batch", "layer"):
        raise InputError(f"norm must be batch or layer, got {kind!r}")
    return PointBatchNorm(channels, momentum=momentum) if kind == "batch" else nn.LayerNorm(channels)
