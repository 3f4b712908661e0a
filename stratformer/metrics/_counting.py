"""What the metrics share: checked inputs, segment overlaps and a base class whose states are counts."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torchmetrics import Metric

from stratformer.errors import InputError

Values = Tensor | np.ndarray
Masks = Any  # [P, N]: a tensor, an array or a SciPy sparse matrix; non-zero is inside


class CountingMetric(Metric):
    """A metric whose states add up over scenes and ranks."""

    is_differentiable = False
    higher_is_better = True
    full_state_update = False

    def add_counts(self, *names: str, shape: tuple[int, ...] = (), dtype: torch.dtype = torch.int64) -> None:
        for name in names:
            self.add_state(name, torch.zeros(shape, dtype=dtype), dist_reduce_fx="sum")

    def count(self, **amounts: Any) -> None:
        for name, amount in amounts.items():
            state = getattr(self, name)
            setattr(self, name, state + torch.as_tensor(amount, dtype=state.dtype, device=state.device))


class Segments(NamedTuple):
    """Disjoint segments of a scene: each point's segment (-1 for none), and each segment's class and size."""

    of_point: np.ndarray
    classes: np.ndarray
    sizes: np.ndarray


def to_numpy(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    return np.asarray(values)


def integer_columns(**columns: Values) -> list[np.ndarray]:
    """The columns as int64 vectors, checked to have one length."""
    arrays = {name: to_numpy(values) for name, values in columns.items()}
    for name, array in arrays.items():
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise InputError(f"{name} must be a vector of integers, but is {array.dtype} of shape {array.shape}.")
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(f"These must have one entry per point of the same scene, but their lengths are {lengths}.")
    return [array.astype(np.int64, copy=False) for array in arrays.values()]


def check_true_classes(classes: np.ndarray, num_classes: int) -> None:
    wrong = classes[(classes < -1) | (classes >= num_classes)]
    if wrong.size:
        raise InputError(f"gt_semantic holds class {wrong[0]}; use 0..{num_classes - 1}, or -1 for void points.")


def scored_masks(
    masks: Masks, classes: Values, scores: Values, num_points: int
) -> Iterator[tuple[np.ndarray, int, float]]:
    """Each prediction's (rows, class, score), in input order."""
    (classes,) = integer_columns(pred_classes=classes)
    scores = to_numpy(scores).astype(np.float64)
    sparse = scipy.sparse.issparse(masks)
    masks = (masks != 0).tocsr() if sparse else to_numpy(masks)
    if scores.shape != classes.shape:
        raise InputError(f"pred_scores has shape {scores.shape}, but there are {len(classes)} pred_classes.")
    if masks.shape != (len(classes), num_points) and (len(classes) or masks.shape[:1] != (0,)):
        raise InputError(f"pred_masks has shape {masks.shape}, not (predictions, points) {len(classes), num_points}.")
    if not np.isfinite(scores).all():
        raise InputError("pred_scores holds NaN or infinity, so the predictions cannot be ranked.")
    for p, (label, score) in enumerate(zip(classes.tolist(), scores.tolist(), strict=True)):
        yield masks.indices[masks.indptr[p] : masks.indptr[p + 1]] if sparse else np.flatnonzero(masks[p]), label, score


def find_segments(classes: np.ndarray, ids: np.ndarray, member: np.ndarray) -> Segments:
    """One segment per (class, id) among the `member` points, ordered by class and then id."""
    distinct_ids, id_rank = np.unique(ids[member], return_inverse=True)
    stride = max(len(distinct_ids), 1)
    keys, segment, sizes = np.unique(classes[member] * stride + id_rank, return_inverse=True, return_counts=True)
    of_point = np.full(len(ids), -1, dtype=np.int64)
    of_point[member] = segment
    return Segments(of_point, keys // stride, sizes)


def overlapping_pairs(first: Segments, second: Segments) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(segment of first, segment of second, IoU) for the pairs that share a point."""
    shared = (first.of_point >= 0) & (second.of_point >= 0)
    stride = max(len(second.sizes), 1)
    keys, common = np.unique(first.of_point[shared] * stride + second.of_point[shared], return_counts=True)
    i, j = np.divmod(keys, stride)
    return i, j, common / (first.sizes[i] + second.sizes[j] - common)


def ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Counts divided in float64; 0 / 0 is NaN."""
    return numerator.double() / denominator.double()
