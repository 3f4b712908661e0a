"""The sizes of a backbone's levels, windows and position tables, checked once."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Integral, Real

from stratformer.errors import InputError
from stratformer.geometry.windows import PatternBuilder, StratifiedWindows, SwinWindows
from stratformer.layers.window_attention import PositionBins

# The original keeps differences of exactly two windows inside its tables with this margin, in metres.
_ORIGINAL_MARGIN = 0.0001


@dataclass(frozen=True)
class WindowLayout:
    """The window settings of `StratifiedBackbone`, which documents them."""

    voxel_size: float
    window_voxels: float
    bins_per_window: int
    position_step: float | None
    sparse_key_scale: int

    def __post_init__(self) -> None:
        check_positive("voxel_size", self.voxel_size)
        check_positive("window_voxels", self.window_voxels)
        check_integer("bins_per_window", self.bins_per_window, lowest=1)
        check_integer("sparse_key_scale", self.sparse_key_scale, lowest=0)
        if self.position_step is not None:
            check_positive("position_step", self.position_step)
            if self.position_step > self._window:
                raise InputError(f"position_step={self.position_step} is larger than the window, {self._window:g}")

    def pattern(self) -> PatternBuilder:
        if self.sparse_key_scale == 0:
            return SwinWindows(self.window_voxels, self._step / self.voxel_size)
        return StratifiedWindows(self.window_voxels, self.sparse_key_scale)

    def bins(self, level: int) -> PositionBins:
        window, step = self._window * 2**level, self._step * 2**level
        if self.sparse_key_scale == 0:
            steps = round(window / step)
            return PositionBins(2 * steps - 1, steps - 0.5, 1.0)
        if self.position_step is None:
            return PositionBins(4 * self.bins_per_window, 2 * window - step / 100, step)
        return PositionBins(2 * math.floor((2 * window + _ORIGINAL_MARGIN) / step), 2 * window - _ORIGINAL_MARGIN, step)

    @property
    def _window(self) -> float:
        return self.voxel_size * self.window_voxels

    @property
    def _step(self) -> float:
        return self.position_step or self._window / self.bins_per_window


def check_levels(channels: object, depths: object, heads: object) -> tuple[list[int], list[int], list[int]]:
    """Three lists of one length, in which each level's heads divide its channels."""
    widths, blocks = _integers("channels", channels, lowest=1), _integers("depths", depths, lowest=0)
    counts = _integers("heads", heads, lowest=1)
    if not len(widths) == len(blocks) == len(counts):
        raise InputError(f"channels, depths and heads need one entry per level, got {widths}, {blocks} and {counts}")
    for level, (width, count) in enumerate(zip(widths, counts, strict=True)):
        if width % count:
            raise InputError(f"heads[{level}]={count} must divide channels[{level}]={width}")
    return widths, blocks, counts


def check_positive(name: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a positive number, got {value!r}")


def check_integer(name: str, value: object, lowest: int) -> None:
    if not isinstance(value, Integral) or int(value) < lowest:
        raise InputError(f"{name} must be an integer of at least {lowest}, got {value!r}")


def _integers(name: str, values: object, lowest: int) -> list[int]:
    if not isinstance(values, list) or not values:
        raise InputError(f"{name} must be a list with one entry per level, got {values!r}")
    for level, value in enumerate(values):
        check_integer(f"{name}[{level}]", value, lowest)
    return values
