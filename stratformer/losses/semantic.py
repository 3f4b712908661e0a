"""Per-point classification loss: weighted, smoothed cross-entropy with an optional Lovasz term."""

from collections.abc import Mapping
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from stratformer.errors import InputError
from stratformer.settings import Fraction, NonNegative, checked, require
from stratformer.structures.batch import PointBatch


class SemanticLoss(nn.Module):
    """Cross-entropy over the labelled points, plus the Lovasz-softmax loss averaged over the labelled scenes.

    Points labelled -1 are ignored, unless they have `candidates`: those cost the surprise of their whole set, at
    its mean class weight, and count against the classes outside it in the Lovasz term.
    A batch without a labelled point has a loss of 0 and zero gradients.

    Args:
        class_weights: One non-negative weight per class for the cross-entropy, or None for equal weights.
        label_smoothing: Share of each target, in 0..1, that is spread evenly over the classes.
        lovasz_weight: Weight of the Lovasz-softmax loss, a convex surrogate of the IoU (Berman et al., CVPR 2018).
    """

    class_weights: Tensor | None

    @checked
    def __init__(
        self,
        class_weights: list[NonNegative] | None = None,
        label_smoothing: Annotated[Fraction, Field(lt=1)] = 0.0,
        lovasz_weight: NonNegative = 0.0,
    ) -> None:
        super().__init__()
        require(class_weights is None or any(class_weights), "class_weights must not all be zero.")
        weights = None if class_weights is None else torch.tensor(class_weights, dtype=torch.float32)
        self.register_buffer("class_weights", weights, persistent=False)
        self.label_smoothing = label_smoothing
        self.lovasz_weight = lovasz_weight

    def counts(self, batch: PointBatch) -> dict[str, Tensor]:
        """Return the scalars that the terms are divided by. They depend on the labels alone and add up over batches."""
        labels = _labels(batch)
        labelled = labels >= 0
        weights = labelled if self.class_weights is None else self.class_weights[labels] * labelled
        if batch.candidates is not None:
            weights = weights + self._partial_weights(batch.candidates)
        labelled_before = F.pad(labelled.cumsum(0), (1, 0))[batch.offsets]
        return {"label_weight": weights.sum().float(), "labelled_scenes": (labelled_before.diff() > 0).sum().float()}

    def forward(
        self, logits: Tensor, batch: PointBatch, totals: Mapping[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        """Return the named terms for `logits` [N, classes], with their weighted sum under "loss".

        `totals` holds `counts` summed over all batches of a step, on all ranks. The terms are then this batch's
        shares, which add up to the loss of the joined batch.
        """
        totals = self.counts(batch) if totals is None else totals
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        labels = _labels(batch)
        weights = None if self.class_weights is None else self.class_weights.to(logits.dtype)
        summed = F.cross_entropy(
            logits, labels, weights, ignore_index=-1, reduction="sum", label_smoothing=self.label_smoothing
        )
        known = (labels >= 0)[:, None].expand_as(logits)  # whether a point is or is not of a class
        if batch.candidates is not None:
            excluded = ~batch.candidates & batch.candidates.any(1, keepdim=True)
            surprise = logits.logsumexp(1) - logits.masked_fill(excluded, -torch.inf).logsumexp(1)
            summed = summed + (self._partial_weights(batch.candidates) * surprise).sum()
            known = known | excluded
        terms = {"cross_entropy": _share(summed, totals["label_weight"])}
        loss = terms["cross_entropy"]
        if self.lovasz_weight:
            sizes = batch.offsets.diff().tolist()
            scenes = zip(logits.softmax(1).split(sizes), labels.split(sizes), known.split(sizes), strict=True)
            summed = torch.stack([_lovasz_softmax(*scene) for scene in scenes]).sum()
            terms["lovasz"] = _share(summed, totals["labelled_scenes"])
            loss = loss + self.lovasz_weight * terms["lovasz"]
        return {**terms, "loss": loss}

    def _partial_weights(self, candidates: Tensor) -> Tensor:
        weights = candidates if self.class_weights is None else candidates * self.class_weights
        return weights.sum(1) / candidates.sum(1).clamp_min(1)


def _labels(batch: PointBatch) -> Tensor:
    if batch.labels is None:
        raise InputError("The batch has no labels, so its loss cannot be computed.")
    return batch.labels


def _share(summed: Tensor, total: Tensor) -> Tensor:
    return summed / torch.where(total > 0, total, 1)


def _lovasz_softmax(probabilities: Tensor, labels: Tensor, known: Tensor) -> Tensor:
    """Return one scene's loss, averaged over the classes present, for `probabilities` [N, classes] and `labels` [N]."""
    truth = labels == torch.arange(probabilities.shape[1], device=labels.device)[:, None]
    # Ignored points get an error of 0: they sort last and add nothing, which spares a boolean index.
    errors = (truth.to(probabilities.dtype) - probabilities.T).abs() * known.T
    errors, order = errors.sort(dim=1, descending=True, stable=True)
    truth = truth.gather(1, order)
    size = truth.sum(1, keepdim=True)
    intersection, union = size - truth.cumsum(1), size + (~truth).cumsum(1)
    jaccard_loss = 1 - intersection.to(errors.dtype) / union
    per_class = (errors * F.pad(jaccard_loss, (1, 0)).diff(dim=1)).sum(1)
    present = size[:, 0] > 0
    return _share((per_class * present).sum(), present.sum())
