"""Precision and recall of disjoint objects at an IoU of one half."""

from typing import Any

import numpy as np
from torch import Tensor

from stratformer.metrics._counting import (
    CountingMetric,
    Masks,
    Values,
    check_true_classes,
    find_segments,
    integer_columns,
    overlapping_pairs,
    ratio,
    scored_masks,
)


class ObjectF1(CountingMetric):
    """2 TP / (predicted + true objects), whatever their class and size; a TP is a pair with an IoU above 0.5.

    `compute()` gives the scalars `object_f1`, `precision` and `recall`, which are NaN without objects.
    """

    matched: Tensor
    predicted: Tensor
    true: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_counts("matched", "predicted", "true")

    def update(self, pred_instance: Values, gt_semantic: Values, gt_instance: Values) -> None:
        """Add a scene: three [N] vectors, in which stuff has instance -1. Void points are removed from both sides."""
        pred_id, true_class, true_id = integer_columns(
            pred_instance=pred_instance, gt_semantic=gt_semantic, gt_instance=gt_instance
        )
        labelled = true_class >= 0
        truth = find_segments(true_class, true_id, labelled & (true_id >= 0))
        predicted = find_segments(np.zeros_like(pred_id), pred_id, labelled & (pred_id >= 0))
        *_, iou = overlapping_pairs(truth, predicted)
        self.count(matched=(iou > 0.5).sum(), predicted=len(predicted.sizes), true=len(truth.sizes))

    def compute(self) -> dict[str, Tensor]:
        return {
            "object_f1": ratio(2 * self.matched, self.predicted + self.true),
            "precision": ratio(self.matched, self.predicted),
            "recall": ratio(self.matched, self.true),
        }


class InstancePrecisionRecall(CountingMetric):
    """The mPrec and mRec that are reported on S3DIS.

    `compute()` gives the scalars `mprec` and `mrec` and the [K] vectors `precision` and `recall`. As in the published
    protocol, one class with a zero denominator makes its mean NaN.

    Args:
        num_classes: K.
        uncovered_as_instance: count the points that no mask covers as one more prediction of class 0.
            Mask3D's published values include this quirk.
    """

    matched: Tensor
    predicted: Tensor
    true: Tensor

    def __init__(self, num_classes: int, uncovered_as_instance: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_classes = num_classes
        self.uncovered_as_instance = uncovered_as_instance
        self.add_counts("matched", "predicted", "true", shape=(num_classes,))

    def update(
        self, pred_masks: Masks, pred_classes: Values, pred_scores: Values, gt_semantic: Values, gt_instance: Values
    ) -> None:
        """Add a scene, given as to `InstanceAP`. A point goes to the best-scored mask that holds it."""
        semantic, instance = integer_columns(gt_semantic=gt_semantic, gt_instance=gt_instance)
        check_true_classes(semantic, self.num_classes)
        pred_class, pred_id = np.zeros_like(semantic), np.full_like(semantic, -1)
        predictions = scored_masks(pred_masks, pred_classes, pred_scores, len(semantic))
        for rank, (rows, label, _) in enumerate(sorted(predictions, key=lambda prediction: -prediction[2])):
            if 0 <= label < self.num_classes:
                free = rows[pred_id[rows] < 0]
                pred_class[free], pred_id[free] = label, rank
        predicted = find_segments(pred_class, pred_id, (pred_id >= 0) | self.uncovered_as_instance)

        member = (semantic >= 0) & (instance >= 0)
        truth = find_segments(np.zeros_like(instance), instance, member)
        votes = np.zeros((len(truth.sizes), self.num_classes), dtype=np.int64)
        np.add.at(votes, (truth.of_point[member], semantic[member]), 1)
        true_classes = votes.argmax(1)

        t, p, iou = overlapping_pairs(truth, predicted)
        matched = np.unique(p[(iou >= 0.5) & (true_classes[t] == predicted.classes[p])])
        self.count(
            matched=np.bincount(predicted.classes[matched], minlength=self.num_classes),
            predicted=np.bincount(predicted.classes, minlength=self.num_classes),
            true=np.bincount(true_classes, minlength=self.num_classes),
        )

    def compute(self) -> dict[str, Tensor]:
        precision, recall = ratio(self.matched, self.predicted), ratio(self.matched, self.true)
        return {"mprec": precision.mean(), "mrec": recall.mean(), "precision": precision, "recall": recall}
