"""From the network's opinion of the candidates to a small plane of terrain in each occupied cell."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from stratformer.data.features.terrain.cells import Cells, distinct
from stratformer.data.features.terrain.evidence import evidence
from stratformer.data.features.terrain.faces import agree_on_faces
from stratformer.data.features.terrain.network import BUILDING, GROUND, KINDS, TerrainNetwork

# What is kept of an occupied cell. Its terrain is a plane, cut off at the heights of the points that are surely ground.
CELL = np.dtype(
    [
        *((name, "f4") for name in ("level", "along_x", "along_y", "floor", "ceiling", "count")),
        ("heights", "f4", 3),
        ("beliefs", "f2", (3, len(KINDS))),
    ]
)
_FLUSH = 0.15  # metres
_COARSER_WEIGHT = 1 / 40  # of the ground within twice the distance


class Judge(NamedTuple):
    """The network, how many turned copies of a raster vote, and how far a face can overrule a cell."""

    network: TerrainNetwork
    views: int
    face_odds: float

    def beliefs(self, cells: Cells) -> np.ndarray:
        """Probabilities [3 candidates, KINDS, X, Y]."""
        votes = np.mean([_beliefs(self.network, cells, turns) for turns in (0, 2, 1, 3)[: self.views]], axis=0)
        if self.face_odds > 1:
            agree_on_faces(cells, votes, self.face_odds)
        return votes


def describe_cells(judge: Judge, cells: Cells, wanted: np.ndarray) -> np.ndarray:
    """A `CELL` record for each cell of the mask `wanted`, which must all be occupied."""
    beliefs = judge.beliefs(cells)
    # Where candidates are the same point, only the lowest of them was trained.
    for candidate in (1, 2):
        beliefs[candidate] = np.where(distinct(cells.counts)[candidate], beliefs[candidate], beliefs[0])
    is_ground = (beliefs[:, GROUND] > 0.5) & (cells.counts > 0)
    if not is_ground.any():
        is_ground[0] = cells.counts > 0
    # The second candidate lies nearer to the middle of a noisy surface than the lowest does.
    seeds = np.where(is_ground[1], cells.points[1], np.where(is_ground[0], cells.points[0], cells.points[2]))
    level, along_x, along_y = _planes(seeds, is_ground.max(axis=0), wanted)
    (x, y, z), is_ground, heights = seeds[:, wanted], is_ground[:, wanted], cells.points[:, 2][:, wanted]
    table = np.empty(len(level), CELL)
    table["level"] = np.where(is_ground.any(axis=0), z - along_x * x - along_y * y, level)
    table["along_x"], table["along_y"], table["count"] = along_x, along_y, cells.counts[wanted]
    table["floor"] = np.where(is_ground[0], heights[0], -np.inf)
    table["ceiling"] = np.where(is_ground[2], heights[2], np.inf)
    # A smooth slope looks like a pitched roof, but no roof continues the plane of the ground around it.
    beliefs, (x, y, _) = beliefs[:, :, wanted], cells.points[:, :, wanted].swapaxes(0, 1)
    is_flush = abs(level + along_x * x + along_y * y - heights) < _FLUSH
    mistaken = beliefs[:, BUILDING] * (is_flush & ~is_ground.any(axis=0))
    beliefs[:, GROUND] += mistaken
    beliefs[:, BUILDING] -= mistaken
    table["heights"], table["beliefs"] = heights.T, beliefs.transpose(2, 0, 1)
    return table


def _beliefs(network: TerrainNetwork, cells: Cells, turns: int) -> np.ndarray:
    """The network's probabilities for the raster after so many quarter turns, turned back."""
    counts, points = (np.rot90(raster, turns, axes=(-2, -1)).copy() for raster in cells)
    for _ in range(turns):
        points[:, 0], points[:, 1] = -points[:, 1], points[:, 0].copy()
    inputs = evidence(Cells(counts, points)), torch.from_numpy(points), torch.from_numpy(counts > 0)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        logits = network(*(raster[None] for raster in inputs))[1][0]
    return np.rot90(logits.contiguous().softmax(1).numpy(), -turns, axes=(-2, -1))


def _planes(seeds: np.ndarray, is_seed: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The height and the gradient, at the centres of the wanted cells, of planes fitted to the nearest seeds."""
    column, row = np.mgrid[: len(is_seed), : is_seed.shape[1]]
    u, v, w = seeds[0] + column, seeds[1] + row, seeds[2].astype(np.float64)
    moments = np.stack([is_seed, u, v, w, u * u, u * v, v * v, u * w, v * w])
    moments *= is_seed
    sums = _spread(torch.from_numpy(moments)).numpy()[:, wanted]
    mu, mv, mw, uu, uv, vv, uw, vw = sums[1:] / sums[0]
    uu, uv, vv, uw, vw = uu - mu * mu + 0.02, uv - mu * mv, vv - mv * mv + 0.02, uw - mu * mw, vw - mv * mw
    along_x, along_y = np.stack([vv * uw - uv * vw, uu * vw - uv * uw]) / (uu * vv - uv * uv)
    return mw + along_x * (column[wanted] - mu) + along_y * (row[wanted] - mv), along_x, along_y


def _spread(sums: Tensor) -> Tensor:
    """Adds to each cell of [channels, X, Y] all the others, with weights that fall steeply with the distance."""
    near = functional.pad(sums, (1, 1, 1, 1))
    near = (near[:, :-2] + near[:, 2:]).add_(near[:, 1:-1], alpha=2)
    near = (near[:, :, :-2] + near[:, :, 2:]).add_(near[:, :, 1:-1], alpha=2)
    if max(sums.shape[1:]) > 2:
        far = _spread(functional.avg_pool2d(sums, 2, ceil_mode=True, divisor_override=1))
        far = functional.interpolate(far[None], scale_factor=2.0)[0]
        near.add_(far[:, : near.shape[1], : near.shape[2]], alpha=_COARSER_WEIGHT)
    return near
