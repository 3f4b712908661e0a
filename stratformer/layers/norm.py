"""Normalisation of the rows of a packed batch."""

from torch import Tensor, nn
from torch.nn import functional as F


class PointBatchNorm(nn.BatchNorm1d):
    """BatchNorm on [N, C]. Fewer than two rows have no variance, so they use the running statistics and leave them."""

    def forward(self, features: Tensor) -> Tensor:
        if features.shape[0] > 1:
            return super().forward(features)
        return F.batch_norm(features, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)


def point_norm(kind: str, channels: int, momentum: float = 0.1) -> nn.Module:
    """A "batch" or "layer" norm. The statistics of a batch of one or two crops hide what those crops have in common."""
    return PointBatchNorm(channels, momentum=momentum) if kind == "batch" else nn.LayerNorm(channels)
