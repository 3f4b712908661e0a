"""The geometry of pasting: which way is up, where an object comes to rest, and what a sensor then sees."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import grey_opening

_CELLS_PER_DIAMETER = 20
_REACH = 3 * _CELLS_PER_DIAMETER  # how far an object slides, in cells
_PLANE_TRIALS = 32
_MOST_PIXELS = 1024
_DEPTH_MARGIN = 4  # point spacings; a slanted surface must not hide itself


def subsample(xyz: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    return xyz if len(xyz) <= count else xyz[rng.integers(len(xyz), size=count)]


def frame_around(axis: np.ndarray) -> np.ndarray:
    """A rotation R such that `xyz @ R.T` has the unit vector `axis` as its z."""
    first = np.cross(np.eye(3)[np.abs(axis).argmin()], axis)
    first /= np.linalg.norm(first)
    return np.stack([first, np.cross(axis, first), axis])


def support_normal(background: np.ndarray, above: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The unit normal of the dominant plane of `background` [n, 3], on the side of the point `above`."""
    points = subsample(background, 256, rng)
    a, b, c = points[rng.integers(len(points), size=(3, _PLANE_TRIALS))]
    normals = np.cross(b - a, c - a)
    lengths = np.linalg.norm(normals, axis=1)
    distances = np.abs(np.einsum("tnd,td->tn", points - a[:, None], normals)) / np.maximum(lengths, 1e-300)[:, None]
    spread = np.where(lengths > 0, np.median(distances, axis=1), np.inf)
    inliers = points[distances[spread.argmin()] <= 2 * spread.min()]
    centre = inliers.mean(0)
    normal = np.linalg.eigh((inliers - centre).T @ (inliers - centre))[1][:, 0]
    return normal if normal @ (above - centre) >= 0 else -normal


def ground_under(ground: np.ndarray, position: np.ndarray, reach: float) -> float | None:
    """The height of the lowest `ground` [n, 3] around `position` [2], or None if there is none within `reach`."""
    squared = np.square(ground[:, :2] - position).sum(1)
    nearest = np.argsort(squared)[:16]
    return float(np.sort(ground[nearest, 2])[len(nearest) // 4]) if squared[nearest[0]] <= reach**2 else None


class Body(NamedTuple):
    """An object centred over the origin: its points [n, 3], and the point of its underside [n, 3] below each."""

    xyz: np.ndarray
    underside: np.ndarray

    @property
    def diameter(self) -> float:
        return 2 * float(np.abs(self.underside[:, :2]).max())


class HeightMap:
    """The highest `obstacles` [n, 3] on a grid around `centre` [2], in cells that follow the size of `body`."""

    def __init__(self, obstacles: np.ndarray, centre: np.ndarray, body: Body) -> None:
        self.body, self.centre = body, centre
        self.cell = body.diameter / _CELLS_PER_DIAMETER
        self.half = _REACH + _CELLS_PER_DIAMETER
        self.side = 2 * self.half + 1
        self.heights = np.full(self.side**2 + 1, -np.inf)  # the last entry takes all that lies off the grid
        np.maximum.at(self.heights, self._cells(obstacles[:, :2]), obstacles[:, 2])

    def slide_free(self, direction: np.ndarray, gap: float) -> np.ndarray | None:
        """The first position along `direction` at which the body touches nothing, after moving on by `gap`."""
        steps = np.rint(np.arange(_REACH)[:, None] * direction).astype(np.int64)
        footprint = np.unique(self._cells(self.body.underside[:, :2] + self.centre))
        free = np.isinf(self.heights[footprint + (steps @ [self.side, 1])[:, None]]).all(1)
        free[: free.argmax() + round(gap / self.cell)] = False
        return self.centre + steps[free.argmax()] * self.cell if free.any() else None

    def resting_height(self, position: np.ndarray, ground: float) -> float:
        """How far the body must be lifted at `position` to lie on the obstacles or the ground."""
        below = np.maximum(self.heights[self._cells(self.body.underside[:, :2] + position)], ground)
        return float((below - self.body.underside[:, 2]).max())

    def covered(self, xyz: np.ndarray, shift: np.ndarray) -> np.ndarray:
        """Which of `xyz` [n, 3] lie inside the body, or right under it, once it is moved by `shift` [3]."""
        cells = self._cells(self.body.xyz[:, :2] + shift[:2])
        top, bottom = np.full_like(self.heights, -np.inf), np.full_like(self.heights, np.inf)
        np.maximum.at(top, cells, self.body.xyz[:, 2] + shift[2])
        np.minimum.at(bottom, cells, self.body.underside[:, 2] + shift[2] - 2 * self.cell)
        top[-1] = -np.inf
        at = self._cells(xyz[:, :2])
        return (bottom[at] <= xyz[:, 2]) & (xyz[:, 2] <= top[at])

    def _cells(self, xy: np.ndarray) -> np.ndarray:
        x, y = (np.rint((xy[:, axis] - self.centre[axis]) / self.cell).astype(np.int64) for axis in (0, 1))
        on_grid = np.maximum(np.abs(x), np.abs(y)) <= self.half
        return np.where(on_grid, (x + self.half) * self.side + y + self.half, self.side**2)


def hidden_from_origin(xyz: np.ndarray, opaque: np.ndarray, spacing: float) -> np.ndarray:
    """Which of `xyz` [n, 3] a sensor at the origin cannot see behind the `opaque` [n] points, `spacing` apart."""
    forward = xyz[opaque].mean(0)
    x, y, z = frame_around(forward / np.linalg.norm(forward)) @ xyz.T
    distance = np.sqrt(x**2 + y**2 + z**2)
    angles = np.stack([np.arctan2(x, z), np.arctan2(y, np.hypot(x, z))])
    angles -= angles.min(1, keepdims=True)
    pixel = max(spacing / np.median(distance[opaque]), angles.max() / _MOST_PIXELS)
    column, row = (angles / pixel).astype(np.int64)
    depth = np.full((column.max() + 1, row.max() + 1), np.inf)
    np.minimum.at(depth.reshape(-1), (column * depth.shape[1] + row)[opaque], distance[opaque])
    # An opening shuts the gaps between an object's points without widening its outline.
    return distance > grey_opening(depth, size=3)[column, row] + _DEPTH_MARGIN * spacing
