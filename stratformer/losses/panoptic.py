"""The training loss of a panoptic model."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from stratformer.errors import InputError
from stratformer.losses.matching import NO_OBJECT, UNKNOWN, Targets
from stratformer.losses.semantic import SemanticLoss
from stratformer.losses.set_loss import SetLoss
from stratformer.models.heads.decoder.output import PanopticOutput
from stratformer.ops.scenes import reduce_rows
from stratformer.settings import NonNegative, checked, require
from stratformer.structures.batch import PointBatch


class _Objects(NamedTuple):
    """A scene's annotation: each point's object (or `NO_OBJECT`, `UNKNOWN`) and each object's thing class (or -1)."""

    of_point: Tensor
    classes: Tensor


class PanopticLoss(nn.Module):
    """A semantic loss, the set loss of every decoder step, and an L1 loss on the centre votes.

    The terms `class`, `bce`, `dice` and `iou` are those of the final prediction; `auxiliary` is the weighted sum over
    the earlier ones. `iou` and `votes` exist only where the model predicts them.

    Args:
        semantic: the loss of the semantic head.
        assignment: "seeds" gives a query the object that holds its seed; "hungarian" matches one to one by cost.
        reduction: "scene_mean" averages over scenes, whatever the batch size. "mask3d" sums the mask terms over the
            batch and pools the class term, so that batch size sets their balance.
        class_weight, bce_weight, dice_weight: of the set loss's terms, and of the matching costs.
        iou_weight, vote_weight, semantic_weight: of the other terms.
        no_object_weight: of a query without an object in the class term.
    """

    @checked
    def __init__(
        self,
        semantic: Any = None,
        assignment: Literal["seeds", "hungarian"] = "seeds",
        reduction: Literal["scene_mean", "mask3d"] = "scene_mean",
        class_weight: NonNegative = 2.0,
        bce_weight: NonNegative = 5.0,
        dice_weight: NonNegative = 2.0,
        iou_weight: NonNegative = 1.0,
        vote_weight: NonNegative = 4.0,
        semantic_weight: NonNegative = 4.0,
        no_object_weight: NonNegative = 0.1,
    ) -> None:
        super().__init__()
        self.semantic = SemanticLoss() if semantic is None else semantic
        self.sets = SetLoss(assignment, reduction, class_weight, bce_weight, dice_weight, iou_weight, no_object_weight)
        self.vote_weight = vote_weight
        self.semantic_weight = semantic_weight

    def counts(self, batch: PointBatch) -> dict[str, Tensor]:
        """The scalars that the terms are divided by. They depend on the targets alone and add up over batches."""
        return {**self.semantic.counts(batch), "scenes": (batch.offsets.diff() > 0).sum().float()}

    def forward(
        self, output: PanopticOutput, batch: PointBatch, totals: Mapping[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        """The named terms, with their weighted sum under "loss". `totals` is as in `SemanticLoss`."""
        totals = self.counts(batch) if totals is None else totals
        terms = self.semantic(output.semantic_logits, batch, totals)
        loss = self.semantic_weight * terms.pop("loss")

        scenes = [slice(*bounds) for bounds in pairwise(batch.offsets.tolist())]
        objects = [_find_objects(batch, rows, output.thing_classes) for rows in scenes]
        *auxiliary, final = self._set_terms(output, scenes, objects, totals["scenes"].clamp_min(1))
        terms |= final
        loss = loss + self.sets.weighted(final)
        if auxiliary:
            terms["auxiliary"] = torch.stack([self.sets.weighted(step) for step in auxiliary]).sum()
            loss = loss + terms["auxiliary"]
        if output.centres is not None:
            errors = [
                _vote_error(output.centres[rows], output.xyz[rows], found, output.voxel_size)
                for rows, found in zip(scenes, objects, strict=True)
            ]
            terms["votes"] = torch.stack(errors).sum() / totals["scenes"].clamp_min(1)
            loss = loss + self.vote_weight * terms["votes"]
        return {**terms, "loss": loss}

    def _set_terms(
        self, output: PanopticOutput, scenes: list[slice], objects: list[_Objects], total_scenes: Tensor
    ) -> list[dict[str, Tensor]]:
        """The set loss's terms for each prediction."""
        by_seeds = self.sets.assignment == "seeds"
        require(
            not by_seeds or output.seeds is not None,
            "Learned queries have no seed to be assigned by. Set instance_loss.assignment=hungarian.",
        )
        targets, representatives = [], []
        for b, (rows, found) in enumerate(zip(scenes, objects, strict=True)):
            masks = found.of_point == torch.arange(len(found.classes), device=found.classes.device)[:, None]
            if output.segments is not None:
                masks, first_rows = _per_segment(masks, output.segments[rows])
                representatives.append(first_rows + rows.start)
            of_seeds = None
            if by_seeds and output.seeds is not None:
                of_seeds = torch.full_like(output.seeds[b], UNKNOWN)
                of_seeds[output.used[b]] = found.of_point[output.seeds[b, output.used[b]] - rows.start]
            targets.append(Targets(masks, found.classes, of_seeds))

        predictions = output.predictions
        if representatives:  # the points of a superpoint have equal logits, and it counts once
            kept = torch.cat(representatives)
            predictions = [replace(step, mask_logits=step.mask_logits.index_select(0, kept)) for step in predictions]
        sizes = [target.masks.shape[1] for target in targets]
        return [self.sets.terms(step, output.used, sizes, targets, total_scenes) for step in predictions]


def _find_objects(batch: PointBatch, rows: slice, thing_classes: tuple[int, ...]) -> _Objects:
    """One object per instance id outside the stuff classes, with the class of its first point."""
    if batch.instances is None or batch.labels is None:
        raise InputError("A panoptic model needs instance ids to train on. Name their field with data.instance_field.")
    labels, ids = batch.labels[rows], batch.instances[rows]
    is_class = labels[:, None] == labels.new_tensor(thing_classes)
    is_thing = is_class.any(1)
    stuff = (labels >= 0) & ~is_thing
    member = (ids >= 0) & ~stuff
    distinct, index = ids[member].unique(return_inverse=True)
    of_point = torch.where(stuff, NO_OBJECT, UNKNOWN).masked_scatter(member, index)
    first = reduce_rows(member.nonzero(), index, len(distinct), "amin")[:, 0]
    return _Objects(of_point, torch.where(is_thing[first], is_class[first].int().argmax(1), -1))


def _per_segment(masks: Tensor, segments: Tensor) -> tuple[Tensor, Tensor]:
    """The [T, S] masks of the superpoints that hold a point of each object, and each superpoint's first row."""
    distinct, segment = segments.unique(return_inverse=True)
    rows = torch.arange(len(segment), device=segment.device)[:, None]
    touched = reduce_rows(masks.T.int(), segment, len(distinct), "amax").T.bool()
    return touched, reduce_rows(rows, segment, len(distinct), "amin")[:, 0]


def _vote_error(centres: Tensor, xyz: Tensor, objects: _Objects, voxel_size: float) -> Tensor:
    """The mean over a scene's objects of their votes' L1 error, in units of their mean radius."""
    rows = (objects.of_point >= 0).nonzero().flatten()
    owner, count, xyz = objects.of_point[rows], len(objects.classes), xyz[rows]
    centre = reduce_rows(xyz, owner, count, "mean")[owner]
    radii = reduce_rows((xyz - centre).norm(dim=1, keepdim=True), owner, count, "mean")
    error = (centres.index_select(0, rows) - centre).abs().sum(1, keepdim=True)
    return reduce_rows(error, owner, count, "mean").sum() / (radii.sum() + max(count, 1) * voxel_size)
