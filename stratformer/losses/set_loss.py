"""The loss between a set of queries and a set of objects."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from stratformer.losses.matching import UNKNOWN, Assignment, Targets, match_cheapest, match_seeds, matching_costs
from stratformer.models.heads.decoder.masks import full_precision
from stratformer.models.heads.decoder.output import QueryPrediction
from stratformer.settings import NonNegative, settings


@settings()
class SetLoss:
    """The class, BCE, dice and IoU terms of one prediction. `PanopticLoss` documents the options."""

    assignment: Literal["seeds", "hungarian"]
    reduction: Literal["scene_mean", "mask3d"]
    class_weight: NonNegative
    bce_weight: NonNegative
    dice_weight: NonNegative
    iou_weight: NonNegative
    no_object_weight: NonNegative

    def terms(
        self,
        prediction: QueryPrediction,
        used: Tensor,
        sizes: Sequence[int],
        targets: Sequence[Targets],
        total_scenes: Tensor | int,
    ) -> dict[str, Tensor]:
        """Unweighted terms, for a prediction whose mask logits have `sizes[b]` rows in scene b."""
        iou_logits = [None] * len(sizes) if prediction.iou_logits is None else full_precision(prediction.iou_logits)
        class_logits = full_precision(prediction.class_logits)
        scenes = zip(class_logits, prediction.mask_logits.split(list(sizes)), iou_logits, used, targets, strict=True)
        per_scene = [self._scene_terms(*scene) for scene in scenes]
        terms = {name: torch.stack([scene[name] for scene in per_scene]) for name in per_scene[0]}
        class_norm = terms.pop("class_norm")
        if self.reduction == "mask3d":
            terms["class"] = terms["class"] / class_norm.sum().clamp_min(1e-12)
            return {name: values.sum() for name, values in terms.items()}
        terms["class"] = terms["class"] / class_norm.clamp_min(1e-12)
        return {name: values.sum() / total_scenes for name, values in terms.items()}

    def weighted(self, terms: dict[str, Tensor]) -> Tensor:
        return torch.stack([getattr(self, f"{name}_weight") * value for name, value in terms.items()]).sum()

    def assign(self, class_logits: Tensor, mask_logits: Tensor, used: Tensor, targets: Targets) -> Assignment:
        if self.assignment == "seeds":
            assert targets.of_seeds is not None
            return match_seeds(targets.of_seeds)
        weights = (self.class_weight, self.bce_weight, self.dice_weight)
        return match_cheapest(matching_costs(class_logits, mask_logits, targets, weights), used)

    def _scene_terms(
        self, class_logits: Tensor, mask_logits: Tensor, iou_logits: Tensor | None, used: Tensor, targets: Targets
    ) -> dict[str, Tensor]:
        pairs = self.assign(class_logits, mask_logits, used, targets)
        no_object = class_logits.shape[1] - 1
        labels = torch.where(used, no_object, -1)
        if targets.of_seeds is not None:
            labels = labels.masked_fill(targets.of_seeds == UNKNOWN, -1)
        labels[pairs.queries] = targets.classes[pairs.targets]
        weights = torch.where(labels == no_object, self.no_object_weight, (labels >= 0).to(class_logits.dtype))
        surprise = F.cross_entropy(class_logits, labels, ignore_index=-1, reduction="none")
        terms = {"class": (weights * surprise).sum(), "class_norm": weights.sum()}

        # A scene without objects selects no column. Its terms are 0, and every parameter still gets a gradient.
        logits = full_precision(mask_logits.T.index_select(0, pairs.queries))
        truth = targets.masks[pairs.targets].to(logits.dtype)
        share = _object_shares(pairs.targets).to(logits.dtype)
        inside, size = logits.sigmoid(), truth.sum(1)
        bce = F.binary_cross_entropy_with_logits(logits, truth, reduction="none").mean(1)
        dice = 1 - (2 * (inside * truth).sum(1) + 1) / (inside.sum(1) + size + 1)
        terms |= {"bce": (share * bce).sum(), "dice": (share * dice).sum()}
        if iou_logits is not None:
            chosen = (logits.detach() > 0).to(truth.dtype)
            common = (chosen * truth).sum(1)
            iou = common / (chosen.sum(1) + size - common).clamp_min(1)
            expected = iou_logits.index_select(0, pairs.queries)
            terms["iou"] = (share * F.binary_cross_entropy_with_logits(expected, iou, reduction="none")).sum()
        return terms


def _object_shares(targets: Tensor) -> Tensor:
    """Weights of the pairs that sum to 1 and give each matched object the same total, however many queries it has."""
    _, of_pair, counts = targets.unique(return_inverse=True, return_counts=True)
    return 1 / (counts[of_pair] * len(counts)).double()
