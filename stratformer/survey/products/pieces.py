"""One file's share of the objects: its instances, or the connected pieces of a class, each with its outline."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import shapely

from stratformer.ops.spatial.voxels import label_cells
from stratformer.survey.products.tile import LabelledTile

_LINK_METRES, _LINK_VOXELS, _LINK_SPACINGS = 1.0, 2.5, 2.5


class Totals(NamedTuple):
    """Figures of groups of points, in a form that can be merged further.

    Attributes:
        sums: [n, 2], the number of points and the sum of their scores.
        highs: [n, 7], the greatest -x, -y, -z, x, y, z and height above the ground.
    """

    sums: np.ndarray
    highs: np.ndarray

    def take(self, rows: np.ndarray) -> Totals:
        return Totals(self.sums[rows], self.highs[rows])

    def merged(self, groups: np.ndarray) -> Totals:
        """A row for each of the `groups` [n], which are numbered from 0."""
        order = np.argsort(groups, kind="stable")
        starts = np.flatnonzero(np.diff(groups[order], prepend=-1))
        return Totals(np.add.reduceat(self.sums[order], starts), np.fmax.reduceat(self.highs[order], starts))


def closed(shape: Any, link: float) -> Any:
    """The shape with gaps narrower than `link` filled in."""
    return shape.buffer(link / 2, join_style="mitre").buffer(-link / 2, join_style="mitre")


def find_pieces(
    tile: LabelledTile, listed: Sequence[int], things: Sequence[int], heights: Callable[[np.ndarray], np.ndarray] | None
) -> list[dict[str, Any]]:
    """The pieces of the `listed` classes, as plain values. Those of `things` follow `pred_instance`."""
    rotation = tile.preprocessing.rotation
    up = 2 if rotation is None else int(np.abs(rotation[2]).argmax())
    plan = np.delete(np.arange(3), up)
    least_link = min(_LINK_METRES / tile.metres, _LINK_VOXELS * tile.voxel_size)
    cells, totals, spacing = _cells(tile, listed, things, heights, plan, least_link / 2)
    if not len(cells):
        return []
    # In steps, so that the tiles of one survey agree.
    link = least_link * 2 ** (max(0, math.ceil(2 * math.log2(_LINK_SPACINGS * spacing / least_link))) / 2)
    # Runs of cells along a row become one box each, around their points.
    order = np.lexsort(cells.T[::-1])
    starts_run = np.append(True, (np.diff(cells[order], axis=0) != [0, 0, 1]).any(axis=1))
    keys, runs = cells[order[starts_run], 0], totals.take(order).merged(np.cumsum(starts_run) - 1)
    pad = min(spacing / 4, link / 8)
    boxes = shapely.box(*(-runs.highs[:, plan] - pad).T, *(runs.highs[:, plan + 3] + pad).T)
    pieces = []
    for rows in np.split(np.arange(len(keys)), np.flatnonzero(np.diff(keys)) + 1):
        instance, label = divmod(int(keys[rows[0]]), len(tile.classes))
        grown = shapely.union_all(shapely.buffer(boxes[rows], link / 2, join_style="mitre"))
        shapes, groups = np.array([grown]), np.zeros(len(rows), np.int64)
        if instance < 0:
            shapes = shapely.get_parts(grown)
            shape, row = shapely.STRtree(shapely.centroid(boxes[rows])).query(shapes, "intersects")
            groups[row] = shape
        merged = runs.take(rows).merged(groups)
        for outline, sums, highs in zip(shapely.buffer(shapes, -link / 2, join_style="mitre"), *merged, strict=True):
            pieces.append(
                {
                    "label": tile.classes.output_codes[label],
                    "class": tile.classes.names[label],
                    "is_instance": instance >= 0,
                    "sums": sums.tolist(),
                    "highs": [None if math.isnan(value) else value for value in highs.tolist()],
                    "up": up,
                    "link": link,
                    "outline": outline.simplify(link / 8).wkb_hex,
                }
            )
    return pieces


def _cells(
    tile: LabelledTile,
    listed: Sequence[int],
    things: Sequence[int],
    heights: Callable[[np.ndarray], np.ndarray] | None,
    plan: np.ndarray,
    size: float,
) -> tuple[np.ndarray, Totals, float]:
    """Returns [n, 3] object keys with cells, the totals of each, and the spacing of all points seen from above."""
    cells, totals = np.empty((0, 3), np.int64), Totals(np.empty((0, 2)), np.empty((0, 7)))
    patches = np.empty((0, 3), np.int64)
    points: np.ndarray = np.empty(0)
    for chunk, labels in tile.chunks():
        instances = np.where(np.isin(labels, things), chunk.fields["pred_instance"] if things else -1, -1)
        keys = instances.astype(np.int64) * len(tile.classes) + labels
        found = np.column_stack([keys, np.floor(chunk.xyz[:, plan] / size).astype(np.int64)])
        patches = np.concatenate([patches, found // 16 * [0, 1, 1]])
        groups, firsts = label_cells(patches)
        patches, points = patches[firsts], np.bincount(groups, np.append(points, np.ones(len(found))))
        chosen = np.isin(labels, listed) & ((instances >= 0) | ~np.isin(labels, things))
        if chosen.any():
            xyz = chunk.xyz[chosen]
            sums = np.column_stack([np.ones(len(xyz)), tile.scores(chunk, instances)[chosen]])
            highs = np.column_stack([-xyz, xyz, heights(xyz) if heights else np.full(len(xyz), np.nan)])
            cells = np.concatenate([cells, found[chosen]])
            groups, firsts = label_cells(cells)
            cells = cells[firsts]
            totals = Totals(np.vstack([totals.sums, sums]), np.vstack([totals.highs, highs])).merged(groups)
    return cells, totals, 16 * size / math.sqrt(np.median(points)) if len(points) else 0.0
