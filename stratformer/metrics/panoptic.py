"""Panoptic quality, as the SemanticKITTI benchmark computes it."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stratformer.errors import InputError
from stratformer.metrics._counting import (
    CountingMetric,
    Values,
    check_true_classes,
    find_segments,
    integer_columns,
    overlapping_pairs,
    ratio,
)


class PanopticQuality(CountingMetric):
    """PQ, SQ and RQ. A segment is the set of points that share a class and an id; -1 is an id like any other.

    `compute()` gives the scalars `pq`, `sq`, `rq`, `pq_things`, `pq_stuff` and `pq_dagger`, and the [K] vectors
    `class_pq`, `class_sq`, `class_rq`, `iou`, `tp`, `fp` and `fn`.

    Args:
        num_classes: K.
        thing_classes: the countable classes; the others are stuff.
        min_points: a smaller unmatched segment is not an error. The benchmark uses 50; 1 switches the rule off.
        absent_as_zero: score a class that has no match and no error as 0, as the benchmark does.
            Otherwise it is NaN and the means skip it.
    """

    tp: Tensor
    fp: Tensor
    fn: Tensor
    matched_iou: Tensor
    common_points: Tensor
    union_points: Tensor
    true_segments: Tensor
    small_true_segments: Tensor

    def __init__(
        self,
        num_classes: int,
        thing_classes: Sequence[int] = (),
        min_points: int = 1,
        absent_as_zero: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not all(0 <= label < num_classes for label in thing_classes):
            raise InputError(f"thing_classes {list(thing_classes)} must be class indices in 0..{num_classes - 1}.")
        self.num_classes = num_classes
        self.thing_classes = tuple(thing_classes)
        self.min_points = min_points
        self.absent_as_zero = absent_as_zero
        self.add_counts("tp", "fp", "fn", "common_points", "union_points", shape=(num_classes,))
        self.add_counts("matched_iou", shape=(num_classes,), dtype=torch.float64)
        self.add_counts("true_segments", "small_true_segments")

    def update(self, pred_semantic: Values, pred_instance: Values, gt_semantic: Values, gt_instance: Values) -> None:
        """Add a scene: four [N] vectors."""
        pred_class, pred_id, true_class, true_id = integer_columns(
            pred_semantic=pred_semantic, pred_instance=pred_instance, gt_semantic=gt_semantic, gt_instance=gt_instance
        )
        check_true_classes(true_class, self.num_classes)
        labelled = true_class >= 0
        answered = labelled & (pred_class >= 0) & (pred_class < self.num_classes)
        truth, predicted = find_segments(true_class, true_id, labelled), find_segments(pred_class, pred_id, answered)

        t, p, iou = overlapping_pairs(truth, predicted)
        match = (iou > 0.5) & (truth.classes[t] == predicted.classes[p])
        missed, spurious = truth.sizes >= self.min_points, predicted.sizes >= self.min_points
        missed[t[match]] = spurious[p[match]] = False
        common = self._per_class(true_class[answered & (pred_class == true_class)])
        self.count(
            tp=self._per_class(truth.classes[t[match]]),
            fp=self._per_class(predicted.classes[spurious]),
            fn=self._per_class(truth.classes[missed]),
            matched_iou=self._per_class(truth.classes[t[match]], iou[match]),
            common_points=common,
            union_points=self._per_class(true_class[labelled]) + self._per_class(pred_class[answered]) - common,
            true_segments=len(truth.sizes),
            small_true_segments=(truth.sizes < self.min_points).sum(),
        )

    def compute(self) -> dict[str, Tensor]:
        if 0 < self.true_segments == self.small_true_segments:
            warnings.warn(
                f"PQ counts no misses: every true segment is smaller than min_points={self.min_points}. Lower it.",
                stacklevel=3,
            )
        rq = ratio(2 * self.tp, 2 * self.tp + self.fp + self.fn)
        iou = ratio(self.common_points, self.union_points)
        if self.absent_as_zero:
            rq, iou = rq.nan_to_num(), iou.nan_to_num()
        sq = torch.where(rq.isnan(), rq, ratio(self.matched_iou, self.tp).nan_to_num())
        pq = sq * rq
        thing = torch.tensor([label in self.thing_classes for label in range(self.num_classes)], device=pq.device)
        return {
            "pq": pq.nanmean(),
            "sq": sq.nanmean(),
            "rq": rq.nanmean(),
            "pq_things": pq[thing].nanmean(),
            "pq_stuff": pq[~thing].nanmean(),
            "pq_dagger": torch.where(thing, pq, iou).nanmean(),
            "class_pq": pq,
            "class_sq": sq,
            "class_rq": rq,
            "iou": iou,
            "tp": self.tp.clone(),
            "fp": self.fp.clone(),
            "fn": self.fn.clone(),
        }

    def _per_class(self, classes: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(classes, weights, minlength=self.num_classes)
