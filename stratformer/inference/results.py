"""What a prediction returns."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

OBJECT = np.dtype(
    [("id", "i4"), ("label", "i4"), ("score", "f4"), ("points", "i8"), ("centre", "f8", 3), ("size", "f8", 3)]
)


@dataclass(frozen=True)
class Prediction:
    """One entry per input row. For a frame, [N] is [H, W].

    Attributes:
        label: int32 [N], the class's output code; -1 for a non-finite, withheld or noise row.
        score: float32 [N], that class's probability; 0 for such a row.
        instance: int32 [N], numbered from 0 by the falling score of its query; -1 for none. None for a semantic model.
        objects: an `OBJECT` record per instance, in their order. None for a semantic model.
        probabilities: float32 [N, classes] on request, in the order of `Predictor.classes`; 0 in an unlabelled row.
        features: float32 [N, C] on request, from the backbone's finest level; 0 in an unlabelled row.
    """

    label: np.ndarray
    score: np.ndarray
    instance: np.ndarray | None = None
    objects: np.ndarray | None = None
    probabilities: np.ndarray | None = None
    features: np.ndarray | None = None


@dataclass(frozen=True)
class FileSummary:
    """What `predict_file` wrote.

    Attributes:
        num_unlabelled: the non-finite, withheld and noise rows among the `num_points`.
        class_points: the points given to each class, by its name.
        doubt: the mean of 1 - `pred_score` over the labelled points.
        bounds: the least and the greatest corner of those, in the file's own coordinates. None if there are none.
        lenders: the files from which a margin was borrowed.
        object_scores: the score of each `pred_instance`.
    """

    num_points: int
    num_unlabelled: int
    class_points: dict[str, int]
    doubt: float
    bounds: list[list[float]] | None
    lenders: list[str]
    object_scores: list[float]


def object_records(xyz: np.ndarray, instance: np.ndarray, label: np.ndarray, score: np.ndarray) -> np.ndarray:
    """A record per distinct `instance` [N] from 0 up, with the mean of its points' `score` and their common `label`.

    `centre` and `size` are those of the box along the axes of `xyz`.
    """
    rows = np.flatnonzero(instance >= 0)
    rows = rows[np.argsort(instance[rows], kind="stable")]
    ids, starts, counts = np.unique(instance[rows], return_index=True, return_counts=True)
    low, high = (extreme.reduceat(xyz[rows], starts) for extreme in (np.minimum, np.maximum))
    scores = np.add.reduceat(score[rows].astype(np.float64), starts) / counts
    columns = [ids, label[rows[starts]], scores, counts, (low + high) / 2, high - low]
    return np.rec.fromarrays(columns, OBJECT).view(OBJECT, np.ndarray)
