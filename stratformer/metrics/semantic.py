"""Semantic scores from a confusion matrix."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from stratformer.metrics._counting import CountingMetric, Values, check_true_classes, integer_columns, ratio


class SemanticConfusion(CountingMetric):
    """mIoU, mAcc and overall accuracy over the points whose true class is not void.

    `compute()` gives the scalars `miou`, `macc` and `oa`, the [K] vectors `iou` and `acc`, and `confusion`
    [K, K + 1], with truth in the rows and, in the last column, predictions outside 0..K-1.

    Args:
        num_classes: K.
        absent_as_zero: score a class with a zero denominator as 0. By default it is NaN and the means skip it.
    """

    confusion: Tensor

    def __init__(self, num_classes: int, absent_as_zero: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_classes = num_classes
        self.absent_as_zero = absent_as_zero
        self.add_counts("confusion", shape=(num_classes, num_classes + 1))

    def update(self, pred_semantic: Values, gt_semantic: Values) -> None:
        """Add points: two [N] vectors of classes. A scene may arrive in several parts."""
        predicted, truth = integer_columns(pred_semantic=pred_semantic, gt_semantic=gt_semantic)
        check_true_classes(truth, self.num_classes)
        column = np.where((predicted >= 0) & (predicted < self.num_classes), predicted, self.num_classes)
        cells = (truth * (self.num_classes + 1) + column)[truth >= 0]
        self.count(confusion=np.bincount(cells, minlength=self.confusion.numel()).reshape(self.confusion.shape))

    def compute(self) -> dict[str, Tensor]:
        correct = self.confusion.diagonal()
        true, predicted = self.confusion.sum(1), self.confusion.sum(0)[:-1]
        iou, acc = ratio(correct, true + predicted - correct), ratio(correct, true)
        if self.absent_as_zero:
            iou, acc = torch.nan_to_num(iou), torch.nan_to_num(acc)
        return {
            "miou": iou.nanmean(),
            "macc": acc.nanmean(),
            "oa": ratio(correct.sum(), true.sum()),
            "iou": iou,
            "acc": acc,
            "confusion": self.confusion.clone(),
        }
