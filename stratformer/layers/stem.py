"""The stem: kernel point convolutions (Thomas et al., 2019) that embed each point with its neighbourhood."""

import math

import torch
from torch import Tensor, nn

from stratformer.layers.linear import Linear
from stratformer.layers.norm import point_norm
from stratformer.ops.fused.dense import fused_linear
from stratformer.ops.fused.kernel_points import kernel_point_sums

KERNEL_RADIUS_VOXELS = 1.5
_MOMENTUM = 0.02
_SLOPE = 0.2


class KernelPointConv(nn.Module):
    """Each of 15 fixed kernel points collects the neighbours within one voxel of it and applies its own matrix."""

    kernel_points: Tensor

    def __init__(self, in_channels: int, out_channels: int, voxel_size: float) -> None:
        super().__init__()
        self.voxel_size = voxel_size
        self.register_buffer("kernel_points", _unit_kernel_points() * KERNEL_RADIUS_VOXELS * voxel_size)
        self.weight = nn.Parameter(torch.empty(len(self.kernel_points), in_channels, out_channels))
        nn.init.xavier_normal_(self.weight)

    def forward(self, features: Tensor, xyz: Tensor, neighbours: Tensor) -> Tensor:
        sums = kernel_point_sums(features, xyz, neighbours, self.kernel_points, self.voxel_size)
        return fused_linear(sums.flatten(1), self.weight.permute(2, 1, 0).flatten(1))


class ResidualConv(nn.Module):
    """A kernel point convolution in a bottleneck of a quarter of the width."""

    def __init__(self, channels: int, voxel_size: float, norm: str) -> None:
        super().__init__()
        narrow = max(channels // 4, 1)
        self.reduce = nn.Sequential(Linear(channels, narrow, bias=False), *_norm_and_activation(norm, narrow))
        self.conv = KernelPointConv(narrow, narrow, voxel_size)
        self.expand = nn.Sequential(Linear(narrow, channels, bias=False), *_norm_and_activation(norm, channels))

    def forward(self, features: Tensor, xyz: Tensor, neighbours: Tensor) -> Tensor:
        return features + self.expand(self.conv(self.reduce(features), xyz, neighbours))


class Stem(nn.Module):
    """One convolution, optionally an MLP on each point alone, and a residual one where level 0 has no attention."""

    def __init__(
        self, in_channels: int, channels: int, voxel_size: float, residual: bool, norm: str, point_mlp: int
    ) -> None:
        super().__init__()
        self.conv = KernelPointConv(in_channels, channels, voxel_size)
        self.norm, self.activation = _norm_and_activation(norm, channels)
        self.residual = ResidualConv(channels, voxel_size, norm) if residual else None
        self.point_mlp = None
        if point_mlp:  # torch's Linear, whose larger initial weights match the normalised convolution
            self.point_mlp = nn.Sequential(nn.Linear(in_channels, point_mlp), nn.ReLU(), nn.Linear(point_mlp, channels))

    def forward(self, features: Tensor, xyz: Tensor, neighbours: Tensor) -> Tensor:
        embedded = self.activation(self.norm(self.conv(features, xyz, neighbours)))
        if self.point_mlp is not None:
            embedded = embedded + self.point_mlp(features)
        return embedded if self.residual is None else self.residual(embedded, xyz, neighbours)


def _norm_and_activation(norm: str, channels: int) -> tuple[nn.Module, nn.Module]:
    return point_norm(norm, channels, _MOMENTUM), nn.LeakyReLU(_SLOPE, inplace=True)


def _unit_kernel_points() -> Tensor:
    """The centre, and 14 points evenly spread on the unit sphere: towards a cube's faces and corners."""
    signs = torch.tensor([-1.0, 1.0])
    corners = torch.cartesian_prod(signs, signs, signs) / math.sqrt(3)
    return torch.cat([torch.zeros(1, 3), torch.eye(3), -torch.eye(3), corners])
