"""What the terrain network sees: differences of height at many scales, and never a height itself."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from stratformer.data.features.terrain.cells import MOST_COUNTED, Cells

CHANNELS = 43
_BLOCK = 4  # Wide openings are taken on blocks of this many cells a side.


def evidence(cells: Cells) -> Tensor:
    """Float32 [CHANNELS, X, Y] for a raster that holds a point, and whose sides are multiples of four."""
    distance, (column, row) = ndimage.distance_transform_edt(cells.counts == 0, return_indices=True)
    low, middle, top = cells.points[:, 2].reshape(3, -1).take(column * cells.counts.shape[1] + row, axis=1)
    # An opening passes beneath whatever is narrower than twice its radius, and a closing above any such pit.
    narrow = [opening(low, radius) for radius in (1, 2, 4, 8, 16)]
    without_pits = _closing(middle, 1)
    blocks = _closing(np.minimum.reduce([without_pits[i::_BLOCK, j::_BLOCK] for i, j in np.ndindex(_BLOCK, _BLOCK)]), 1)
    wide = [_enlarged(opening(blocks, radius // _BLOCK)) for radius in (8, 16, 32, 64, 96)]
    # A wall makes the surface drop at once from one radius to the next; a hill lets it sink gradually.
    drops = [upper - lower for upper, lower in pairwise([low, *narrow])]
    differences = [
        *(middle - low, top - low, top - middle, top - opening(top, 1), _closing(top, 1) - top),
        *(low - neighbour for neighbour in _neighbours(low, 1)),
        *(middle - neighbour for neighbour in _neighbours(middle, 2)),
        *(low - surface for surface in (*narrow, wide[0])),
        *(_closing(low, radius) - low for radius in (1, 2, 5)),
        *(middle - surface for surface in (opening(without_pits, 2), opening(without_pits, 4), *wide)),
        *(surface - middle for surface in (without_pits, _closing(middle, 3), _enlarged(_closing(blocks, 3)))),
        *(np.maximum.reduce(drops[:3]), np.maximum.reduce(drops[3:])),
        *(upper - lower for upper, lower in pairwise(wide)),
        distance / 4,
    ]
    layout = np.stack([cells.counts > 0, cells.counts / MOST_COUNTED, *(2 * cells.points[0, :2])], dtype=np.float32)
    return torch.cat([squashed(torch.from_numpy(np.stack(differences, dtype=np.float32))), torch.from_numpy(layout)])


def squashed(metres: Tensor) -> Tensor:
    """Linear within a few decimetres, where they decide; logarithmic beyond, where only the scale does."""
    return metres.abs().mul_(4).add_(1).log_().mul_(0.5).copysign_(metres)


def opening(surface: np.ndarray, radius: int) -> np.ndarray:
    return _extreme(_extreme(surface, radius, np.minimum), radius, np.maximum)


def _closing(surface: np.ndarray, radius: int) -> np.ndarray:
    return _extreme(_extreme(surface, radius, np.maximum), radius, np.minimum)


def _extreme(surface: np.ndarray, radius: int, choose: np.ufunc) -> np.ndarray:
    """The minimum or maximum in a square, by doubling its side: several times faster than ndimage's filters."""
    surface, side = np.pad(surface, radius, mode="edge"), 1
    while step := min(side, 2 * radius + 1 - side):
        surface = choose(surface[step:], surface[:-step])
        surface = choose(surface[:, step:], surface[:, :-step])
        side += step
    return surface


def _neighbours(surface: np.ndarray, step: int) -> list[np.ndarray]:
    padded, inner = np.pad(surface, step, mode="edge"), slice(step, -step)
    return [
        padded[: -2 * step, inner],
        padded[2 * step :, inner],
        padded[inner, : -2 * step],
        padded[inner, 2 * step :],
    ]


def _enlarged(blocks: np.ndarray) -> np.ndarray:
    return blocks.repeat(_BLOCK, axis=1).repeat(_BLOCK, axis=0)
