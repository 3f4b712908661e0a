"""The sizes of the windows and of the position tables."""

import math
from dataclasses import dataclass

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
        if self._step > self._window:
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
