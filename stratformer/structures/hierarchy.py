"""The levels and windows that the window layers read.

Rows of a level are sorted by scene, then by window, so that neighbours in space are neighbours in memory.
"""

from dataclasses import dataclass

from torch import Tensor

from stratformer.structures.pattern import AttentionPattern
from stratformer.structures.transfer import Transferable


@dataclass
class Windows(Transferable):
    """Who attends to whom in one block.

    Attributes:
        pattern: over the rows of the level.
        positions: float32 [n, 3], the coordinates whose differences select rows of the position tables.
        pair_features: [pairs, ...] in the order of `pattern.pairs()`, for an attention of your own.
    """

    pattern: AttentionPattern
    positions: Tensor
    pair_features: Tensor | None = None


@dataclass
class Level(Transferable):
    """One resolution of a batch, with n rows.

    Attributes:
        xyz: float32 [n, 3].
        offsets: int64 [scenes + 1].
        windows: the level's blocks use these in turn. Empty where it has no blocks.
        down: int32 [n, 16], the nearest rows of the next finer level, -1 where there are fewer. None at level 0.
        up: int32 [n, 3], the nearest rows of the next coarser level, likewise. None at the coarsest level.
        up_weights: float32 [n, 3], inverse distances to the `up` rows that sum to 1.
    """

    xyz: Tensor
    offsets: Tensor
    windows: tuple[Windows, ...] = ()
    down: Tensor | None = None
    up: Tensor | None = None
    up_weights: Tensor | None = None
