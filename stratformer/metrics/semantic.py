"""Semantic scores from a confusion matrix."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from stratformer.metrics._counting import CountingMetric, Values, check_true_classes, integer_columns, ratio, to_numpy


class SemanticConfusion(CountingMetric):
    """mIoU, mAcc and overall accuracy over the points whose true class is not void.

    `compute()` gives the scalars `miou`, `macc` and `oa`, the [K] vectors `iou` and `acc`, and `confusion`
    [K, K + 1], with truth in the rows and, in the last column, predictions outside 0..K-1.

    Args:
        num_classes: K.
        absent_as_zero: score a class with a zero denominator as 0. By default it is NaN and the means skip it.
    """

    confusion: Tensor
    ruled_out: Tensor  # by predicted class, the points whose partial label excludes it
    narrowed: Tensor  # the points with a partial label, and those of them whose prediction it allows

    def __init__(self, num_classes: int, absent_as_zero: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_classes = num_classes
        self.absent_as_zero = absent_as_zero
        self.add_counts("confusion", shape=(num_classes, num_classes + 1))
        self.add_counts("ruled_out", shape=(num_classes,))
        self.add_counts("narrowed", shape=(2,))

    def update(self, pred_semantic: Values, gt_semantic: Values, candidates: Values | None = None) -> None:
        """Add points: two [N] vectors of classes. A scene may arrive in several parts.

        Args:
            candidates: bool [N, K], for void points the classes that they may be. Any other prediction is a false
                positive. One of them proves nothing about its class, and counts only toward `oa`.
        """
        predicted, truth = integer_columns(pred_semantic=pred_semantic, gt_semantic=gt_semantic)
        check_true_classes(truth, self.num_classes)
        column = np.where((predicted >= 0) & (predicted < self.num_classes), predicted, self.num_classes)
        cells = (truth * (self.num_classes + 1) + column)[truth >= 0]
        self.count(confusion=np.bincount(cells, minlength=self.confusion.numel()).reshape(self.confusion.shape))
        if candidates is not None:
            rows = np.flatnonzero(to_numpy(candidates).any(axis=1) & (truth < 0))
            allowed = np.pad(to_numpy(candidates)[rows], [(0, 0), (0, 1)])[np.arange(len(rows)), column[rows]]
            ruled_out = np.bincount(column[rows[~allowed]], minlength=self.num_classes + 1)[:-1]
            self.count(ruled_out=ruled_out, narrowed=[len(rows), int(allowed.sum())])

    def compute(self) -> dict[str, Tensor]:
        correct = self.confusion.diagonal()
        true, predicted = self.confusion.sum(1), self.confusion.sum(0)[:-1] + self.ruled_out
        iou, acc = ratio(correct, true + predicted - correct), ratio(correct, true)
        if self.absent_as_zero:
            iou, acc = torch.nan_to_num(iou), torch.nan_to_num(acc)
        return {
            "miou": iou.nanmean(),
            "macc": acc.nanmean(),
            "oa": ratio(correct.sum() + self.narrowed[1], true.sum() + self.narrowed[0]),
            "iou": iou,
            "acc": acc,
            "confusion": self.confusion.clone(),
        }
