"""Finds which row of a prediction is which row of the truth, although another program may have sorted or rounded it."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

_ROUNDING = 0.6  # of the coarser file's step: half of it, and a little for the finer file's own rounding


def pair_rows(
    predicted: np.ndarray,
    true: np.ndarray,
    predicted_keys: Sequence[np.ndarray],
    true_keys: Sequence[np.ndarray],
    coarsest: float,
) -> np.ndarray | None:
    """For each true row the predicted row, given both xyz [N, 3]. None if they are not the same points.

    Args:
        predicted_keys, true_keys: columns [N] by whose order points at one position are paired, the last first.
        coarsest: the largest step to which coordinates can have been rounded.
    """
    clouds = [np.where(np.isfinite(xyz).all(axis=1, keepdims=True), xyz, np.nan) for xyz in (predicted, true)]
    if np.array_equal(clouds[0], clouds[1], equal_nan=True):
        return np.arange(len(true))
    finite = [~np.isnan(xyz[:, 0]) for xyz in clouds]
    steps = [_step(xyz[rows]) for xyz, rows in zip(clouds, finite, strict=True)]
    tolerance = _ROUNDING * min(max(steps), coarsest)
    both = finite[0] & finite[1]  # A format without NaN has put such rows somewhere.
    if both.sum() == min(map(np.sum, finite)) > 0 and np.abs(predicted[both] - true[both]).max() <= tolerance:
        return np.arange(len(true))

    coarse = int(steps[1] > steps[0])
    tree, orders, places = KDTree(np.unique(clouds[coarse][finite[coarse]], axis=0)), [], []
    for xyz, rows, keys in zip(clouds, finite, (predicted_keys, true_keys), strict=True):
        place = np.full(len(xyz), -1)  # A point with none near it gets a place that no point of the other file has.
        place[rows] = tree.query(xyz[rows], p=np.inf, distance_upper_bound=tolerance)[1]
        orders.append(np.lexsort([*keys, place]))
        places.append(place[orders[-1]])
    return orders[0][np.argsort(orders[1])] if np.array_equal(places[0], places[1]) else None


def _step(xyz: np.ndarray) -> float:
    """The step to which coordinates were rounded: that of their grid, or of the floats that held them."""
    gaps = [np.diff(values).min() for axis in xyz.T if len(values := np.unique(axis)) > 1]
    float32 = np.array_equal(xyz, xyz.astype(np.float32))
    spacing = np.abs(xyz).max(initial=1) * (2.0**-23 if float32 else 1e-12)
    return max(float(np.median(gaps)) if gaps else 0.0, spacing)
