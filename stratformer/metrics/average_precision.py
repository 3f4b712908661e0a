"""Average precision of instance masks, as the ScanNet benchmark defines it."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchmetrics.utilities import dim_zero_cat

from stratformer.metrics._counting import (
    CountingMetric,
    Masks,
    Values,
    check_true_classes,
    find_segments,
    integer_columns,
    scored_masks,
)

# In percent, so that every comparison is one of integers. The benchmark has no 95.
THRESHOLDS = (50, 55, 60, 65, 70, 75, 80, 85, 90, 25)


class _Overlaps(NamedTuple):
    """One scene's P predictions and G instances of one class."""

    scores: np.ndarray  # [P]
    sizes: np.ndarray  # [P]
    excused: np.ndarray  # [P] points that are void or in a small instance of the class
    common: np.ndarray  # [P, G]
    union: np.ndarray  # [P, G]
    regular: np.ndarray  # [G]


class InstanceAP(CountingMetric):
    """ScanNet's AP (IoU thresholds 0.50 to 0.90), AP50 and AP25.

    `compute()` gives the scalars `ap`, `ap50` and `ap25`, the [K] vectors `class_ap`, `class_ap50` and `class_ap25`,
    and `table` [K, 10], whose last column is the threshold 0.25. A class without true instances is NaN and is skipped.

    Args:
        num_classes: K.
        min_points: smaller predictions are discarded, and smaller true instances need not be found.
    """

    entries: list[Tensor]  # rows of (class, threshold's column, score, 1 if true)
    regular: Tensor
    small: Tensor

    def __init__(self, num_classes: int, min_points: int = 100, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_classes = num_classes
        self.min_points = min_points
        self.add_counts("regular", "small", shape=(num_classes,))
        self.add_state("entries", [], dist_reduce_fx="cat")
        self.reset()

    def reset(self) -> None:
        super().reset()
        # A rank that gets no scene must still offer the others a tensor of the right rank and type.
        self.entries.append(torch.zeros(0, 4, dtype=torch.float64, device=self.device))

    def update(
        self, pred_masks: Masks, pred_classes: Values, pred_scores: Values, gt_semantic: Values, gt_instance: Values
    ) -> None:
        """Add a scene: masks [P, N] (dense or SciPy sparse; they may overlap), classes and scores [P], truth [N]."""
        semantic, instance = integer_columns(gt_semantic=gt_semantic, gt_instance=gt_instance)
        check_true_classes(semantic, self.num_classes)
        truth = find_segments(semantic, instance, (semantic >= 0) & (instance >= 0))
        regular = truth.sizes >= self.min_points

        by_class: dict[int, list[tuple[float, np.ndarray]]] = {}
        for rows, label, score in scored_masks(pred_masks, pred_classes, pred_scores, len(semantic)):
            if 0 <= label < self.num_classes and len(rows) >= max(self.min_points, 1):
                void_then_instances = np.bincount(truth.of_point[rows] + 1, minlength=len(regular) + 1)
                by_class.setdefault(label, []).append((score, void_then_instances))

        entries = []
        for label, predictions in by_class.items():
            scores, counts = map(np.array, zip(*predictions, strict=True))
            own = truth.classes == label
            sizes, common = counts.sum(1), counts[:, 1:][:, own]
            excused = counts[:, 0] + common[:, ~regular[own]].sum(1)
            union = sizes[:, None] + truth.sizes[own] - common
            overlaps = _Overlaps(scores, sizes, excused, common, union, regular[own])
            for column, percent in enumerate(THRESHOLDS):
                entries += [(label, column, score, true) for score, true in _judge(overlaps, percent)]

        self.entries.append(torch.tensor(entries, dtype=torch.float64, device=self.device).reshape(-1, 4))
        self.count(
            regular=np.bincount(truth.classes[regular], minlength=self.num_classes),
            small=np.bincount(truth.classes[~regular], minlength=self.num_classes),
        )

    def compute(self) -> dict[str, Tensor]:
        if self.small.any() and not self.regular.any():
            warnings.warn(
                f"AP is undefined: every true instance has fewer than min_points={self.min_points} points. Lower it.",
                stacklevel=3,
            )
        entries = dim_zero_cat(self.entries).cpu().numpy()
        table = torch.full((self.num_classes, len(THRESHOLDS)), torch.nan, dtype=torch.float64)
        for label in self.regular.nonzero().flatten().tolist():
            of_class = entries[entries[:, 0] == label]
            for column in range(len(THRESHOLDS)):
                scores, true = of_class[of_class[:, 1] == column, 2:].T
                table[label, column] = _area_under_curve(scores, true, int(self.regular[label]))
        table = table.to(self.device)
        per_class = {"ap": table[:, :-1].mean(1), "ap50": table[:, 0], "ap25": table[:, -1]}
        means = {name: values.nanmean() for name, values in per_class.items()}
        return {**means, **{f"class_{name}": values for name, values in per_class.items()}, "table": table}


def _judge(overlaps: _Overlaps, percent: int) -> list[tuple[float, bool]]:
    """The (score, is true) entries of one scene and class at one threshold."""
    passes = 100 * overlaps.common > percent * overlaps.union
    unclaimed = np.ones(len(passes), dtype=bool)
    entries = []
    for instance in np.flatnonzero(overlaps.regular):
        candidates = np.flatnonzero(passes[:, instance] & unclaimed)
        ranked = sorted(overlaps.scores[candidates].tolist(), reverse=True)
        entries += [(score, rank == 0) for rank, score in enumerate(ranked)]
        unclaimed[candidates[:1]] = False  # the benchmark claims the first candidate, not the best
    false = ~passes.any(1) & (100 * overlaps.excused <= percent * overlaps.sizes)
    return entries + [(score, False) for score in overlaps.scores[false].tolist()]


def _area_under_curve(scores: np.ndarray, true: np.ndarray, num_instances: int) -> float:
    """Trapezoids under the raw precision-recall curve; tied scores enter together."""
    _, step = np.unique(-scores, return_inverse=True)
    found = np.bincount(step, weights=true)
    precision = np.concatenate([[1.0], found.cumsum() / np.bincount(step).cumsum()])
    return float((found / num_instances * (precision[1:] + precision[:-1]) / 2).sum())
