"""Guesses from the spacing of its points that a cloud is in another unit than the training data."""

from __future__ import annotations

import math
import warnings
from typing import Any

import numpy as np
from scipy.spatial import cKDTree

from stratformer.ops.spatial.voxels import voxel_sample

_LARGEST_USUAL_RATIO = 2.4  # of point spacings: about six times the density. Feet give 3.28.
_FEWEST_POINTS = 100
_PROBES, _POOL = 64, 20_000
_METRES_PER_UNIT = {"feet": 0.3048, "inches": 0.0254, "centimetres": 0.01, "millimetres": 0.001}


def warn_about_spacing(name: str, xyz: np.ndarray, statistics: dict[str, Any] | None) -> None:
    """`xyz` is a part of the scene at its full density. `statistics` has `spacing`, and may have `spacing_range`."""
    if len(xyz) < _FEWEST_POINTS or not statistics or not (trained := statistics.get("spacing")):
        return
    least, most = statistics.get("spacing_range", (trained, trained))
    pool = xyz[np.random.default_rng(0).integers(len(xyz), size=min(len(xyz), _POOL))]
    tree = cKDTree(xyz, balanced_tree=False, compact_nodes=False)
    # The spacing at most points is the training data's measure. That over most of the space resists a dense blob.
    for probes in (lambda: pool[: 4 * _PROBES], lambda: _spread_evenly(pool)):
        distances = tree.query(probes(), k=8)[0]
        spacing = float(np.median(np.where(distances > 0, distances, np.inf).min(axis=1)))
        if least / _LARGEST_USUAL_RATIO <= spacing <= most * _LARGEST_USUAL_RATIO:
            return
    if math.isfinite(spacing):
        warnings.warn(
            f"{name}: its points are {spacing:.3g} apart, but those of the training data were {trained:.3g} apart. "
            f"{_remedy(spacing / trained)} If the units are right, the density differs, which costs accuracy.",
            stacklevel=1,
        )


def _spread_evenly(xyz: np.ndarray) -> np.ndarray:
    """A point from each occupied cell of the coarsest grid that has enough of them."""
    for cell in (np.ptp(xyz, axis=0).max() or 1.0) / 2.0 ** np.arange(3, 40):
        if len(rows := voxel_sample(xyz, cell)[0]) >= _PROBES:
            break
    return xyz[rows]


def _remedy(ratio: float) -> str:
    """Names the unit that best explains a spacing `ratio` times the training data's."""
    units = sorted(_METRES_PER_UNIT.items(), key=lambda unit: abs(abs(math.log(ratio)) + math.log(unit[1])))
    unit, metres = units[0]
    theirs, ours, scale = (unit, "metres", metres) if ratio > 1 else ("metres", unit, 1 / metres)
    return f"If its units are {theirs} and the model's are {ours}, convert them: `predict --scale {scale:.6g}`."
