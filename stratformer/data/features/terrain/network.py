"""A small U-Net that says what each cell's three candidates are, and then checks them against its own terrain."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from stratformer.data.features.terrain.evidence import CHANNELS, squashed

KINDS = ("other", "ground", "vegetation", "building", "noise")
GROUND, BUILDING = KINDS.index("ground"), KINDS.index("building")
_WIDTHS = (16, 24, 40, 56, 72)
STRIDE = 2 ** (len(_WIDTHS) - 1)
_PLANE_RADII = (2, 5, 14)


def _convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs, momentum=0.02), nn.ReLU(inplace=True))


class _Residual(nn.Sequential):
    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


class TerrainNetwork(nn.Module):
    """Rasters whose sides are multiples of `STRIDE` -> logits [B, 3 candidates, KINDS, X, Y]."""

    def __init__(self) -> None:
        super().__init__()
        width, outputs = _WIDTHS[0], 3 * len(KINDS)
        self.stem = nn.Sequential(_convolution(CHANNELS, 32, 1), _convolution(32, width, 1))
        self.downs = nn.ModuleList(
            nn.Sequential(_convolution(fine, coarse, stride=2), _Residual(_convolution(coarse, coarse)))
            for fine, coarse in pairwise(_WIDTHS)
        )
        self.bottom = _Residual(_convolution(_WIDTHS[-1], _WIDTHS[-1]), _convolution(_WIDTHS[-1], _WIDTHS[-1]))
        self.narrowings = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in pairwise(_WIDTHS))
        self.ups = nn.ModuleList(_Residual(_convolution(fine, fine)) for fine in _WIDTHS[:-1])
        self.guess = nn.Conv2d(width, outputs, 1)
        self.check = nn.Sequential(
            _convolution(width + 6 * len(_PLANE_RADII), width, 1),
            _convolution(width, width),
            nn.Conv2d(width, outputs, 1),
        )

    def forward(self, evidence: Tensor, points: Tensor, occupied: Tensor) -> tuple[Tensor, Tensor]:
        """The first guess and the checked answer, given a batch of `evidence`, `Cells.points` and bool [B, X, Y]."""
        levels = [self.stem(evidence.contiguous(memory_format=torch.channels_last))]
        for down in self.downs:
            levels.append(down(levels[-1]))
        features = self.bottom(levels.pop())
        for narrowing, up in zip(self.narrowings[::-1], self.ups[::-1], strict=True):
            features = up(levels.pop() + functional.interpolate(narrowing(features), scale_factor=2.0))
        guess = self.guess(features).unflatten(1, (3, -1))
        with torch.no_grad():
            misfits = _misfits(points, guess[:, :2].contiguous().softmax(2)[:, :, GROUND] * occupied[:, None])
        both = torch.cat([features, misfits.contiguous(memory_format=torch.channels_last)], 1)
        return guess, guess + self.check(both).unflatten(1, (3, -1))


def _misfits(points: Tensor, belief: Tensor) -> Tensor:
    """How each candidate lies to planes through the believed ground around its cell, and how well those fit."""
    size = points.shape[-2:]
    x = points[:, :, 0].double() + torch.arange(size[0])[:, None]
    y = points[:, :, 1].double() + torch.arange(size[1])
    z = points[:, :, 2].double()
    takes_second = belief[:, 1] > belief[:, 0] + 0.2
    u, v, w = (torch.where(takes_second, axis[:, 1], axis[:, 0]) for axis in (x, y, z))
    weight = belief.amax(1).double() ** 3
    wu, wv, ww = weight * u, weight * v, weight * w
    moments = torch.stack([weight, wu, wv, ww, wu * u, wu * v, wv * v, wu * w, wv * w, ww * w])
    channels = []
    for radius in _PLANE_RADII:
        # A trace of the cell's own point keeps the plane defined where nothing else is believed.
        sums = _square_sums(moments, radius).sub_(moments, alpha=0.999)
        total = sums[0].clamp(min=1e-9)
        mu, mv, mw, uu, uv, vv, uw, vw, zz = sums[1:].div_(total)
        uu, uv, vv = (uu - mu * mu).float() + 0.1, (uv - mu * mv).float(), (vv - mv * mv).float() + 0.1
        uw, vw, zz = (uw - mu * mw).float(), (vw - mv * mw).float(), (zz - mw * mw).float()
        determinant = (uu * vv - uv * uv).clamp_(min=0.01)
        along_x, along_y = ((vv * uw - uv * vw) / determinant), ((uu * vw - uv * uw) / determinant)
        above = (z - mw[:, None] - along_x[:, None] * (x - mu[:, None]) - along_y[:, None] * (y - mv[:, None])).float()
        scatter = (zz - along_x * uw - along_y * vw).clamp_(min=0).sqrt_()
        quality = torch.stack([scatter, torch.hypot(along_x, along_y), total.float() / (4 * radius)], 1)
        channels.append(torch.cat([2 * above, quality], 1) * (total > 1e-4)[:, None])
    return squashed(torch.cat(channels, 1))


def _square_sums(values: Tensor, radius: int) -> Tensor:
    side = 2 * radius + 1
    sums = functional.pad(values, (radius + 1, radius, radius + 1, radius)).cumsum_(-1)
    sums = (sums[..., side:] - sums[..., :-side]).cumsum_(-2)
    return sums[..., side:, :] - sums[..., :-side, :]
