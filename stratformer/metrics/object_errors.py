"""What went wrong with the objects of a scene: missed, spurious, merged or split."""

import numpy as np

from stratformer.metrics._counting import Segments, find_segments, overlapping_pairs

KINDS = ("missed", "spurious", "merged", "split")


def object_errors(
    pred_semantic: np.ndarray, pred_instance: np.ndarray, gt_semantic: np.ndarray, gt_instance: np.ndarray
) -> dict[str, tuple[Segments, np.ndarray]]:
    """For each kind, the true or the predicted objects, and which of them are of that kind. Void points are removed.

    A true object is merged if one prediction holds most of it and most of another, and split if it holds most of two
    predictions. What takes part in neither and has no match (an IoU above 0.5) is missed or, if predicted, spurious.
    """
    labelled = gt_semantic >= 0
    truth = find_segments(gt_semantic, gt_instance, labelled & (gt_instance >= 0))
    found = find_segments(pred_semantic, pred_instance, labelled & (pred_instance >= 0) & (pred_semantic >= 0))
    t, p, iou = overlapping_pairs(truth, found)
    common = np.rint(iou * (truth.sizes[t] + found.sizes[p]) / (1 + iou))
    holds, piece = 2 * common > truth.sizes[t], 2 * common > found.sizes[p]
    merging = holds & (np.bincount(p, holds)[p] > 1)
    splitting = piece & (np.bincount(t, piece)[t] > 1)
    explained = merging | splitting | (iou > 0.5)
    true_ids, found_ids = np.arange(len(truth.sizes)), np.arange(len(found.sizes))
    return {
        "missed": (truth, ~np.isin(true_ids, t[explained])),
        "spurious": (found, ~np.isin(found_ids, p[explained])),
        "merged": (truth, np.isin(true_ids, t[merging])),
        "split": (truth, np.isin(true_ids, t[splitting])),
        "merged_into": (found, np.isin(found_ids, p[merging])),
    }
