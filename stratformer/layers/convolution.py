"""Submanifold sparse convolution as a layer."""

import torch
from torch import Tensor, nn

from stratformer.ops.convolution.function import sparse_conv


class SparseConv(nn.Module):
    """A convolution `size` voxels wide. Its weight is [out, size, size, size, in], as in spconv 2."""

    def __init__(self, in_channels: int, out_channels: int, size: int = 3, bias: bool = True) -> None:
        super().__init__()
        bound = (size**3 * in_channels) ** -0.5
        self.weight = nn.Parameter(torch.empty(out_channels, size, size, size, in_channels).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(out_channels).uniform_(-bound, bound)) if bias else None

    def forward(self, features: Tensor, table: Tensor) -> Tensor:
        """[N, in] -> [N, out], with the `table` of `voxel_neighbours` for this size."""
        return sparse_conv(features, table, self.weight, self.bias)
