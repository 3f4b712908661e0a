"""Named ways to look at a tile more than once. The class probabilities of all passes are averaged."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stratformer.errors import InputError

_QUARTER_TURN = np.array([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]])


@dataclass(frozen=True)
class View:
    """A copy of a tile, turned about the up axis, on a voxel grid moved by `grid_shift` voxels along each axis."""

    quarter_turns: int = 0
    grid_shift: float = 0.0

    @property
    def rotation(self) -> np.ndarray:
        return np.linalg.matrix_power(_QUARTER_TURN, self.quarter_turns)


@dataclass(frozen=True)
class Protocol:
    """The passes over each tile. The first view is always the tile as it is.

    Attributes:
        every_point: let the points of a voxel take turns to represent it, each getting only its own votes.
            Otherwise one point represents the voxel, and all share its vote.
    """

    views: tuple[View, ...]
    every_point: bool = False


# A name stands for one procedure for ever, because published scores cite it.
PROTOCOLS = {
    "single": Protocol((View(),)),
    "tta": Protocol(tuple(View(turns, turns / 4) for turns in range(4))),
    "voting": Protocol(tuple(View(turns, shift) for shift in (0.0, 0.5) for turns in range(4)), every_point=True),
}


def protocol_named(name: str) -> Protocol:
    if name not in tuple(PROTOCOLS):
        raise InputError(f"There is no protocol {name!r}. The choices are {', '.join(PROTOCOLS)}.")
    return PROTOCOLS[name]
