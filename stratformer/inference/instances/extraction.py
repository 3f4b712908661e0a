"""From a panoptic model's output to scored masks and to a disjoint labelling."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import expit

from stratformer.checkpoint.settings import InstanceSettings
from stratformer.inference.instances.confidence import USUAL, object_scores
from stratformer.inference.instances.parts import connected_parts, count_patches, source_rows_without_specks
from stratformer.models.heads.decoder.output import PanopticOutput
from stratformer.settings import require

# A voxel joins an object if its mask and the semantic head together favour that, but never below this mask value.
_LEAST_MASK_PROBABILITY = 0.1
_SURELY_A_THING = 0.9


@dataclass
class SceneInstances:
    """The objects of one scene with n voxels. Classes are indices into the model's semantic classes.

    Attributes:
        masks: bool [P, n], by falling score. They may overlap, and one mask may appear with several classes.
        classes: [P].
        scores: [P], in 0..1.
        semantic: [n], each voxel's class in the panoptic labelling.
        instance: [n], each voxel's object in 0..M-1, or -1.
        instance_classes: [M].
        instance_scores: [M], falling: those of the objects' queries.
        object_scores: [M], those lowered where the rest of the output casts doubt. They are what users get.
        crowded: whether the scene seems to hold more objects than the queries could find.
    """

    masks: np.ndarray
    classes: np.ndarray
    scores: np.ndarray
    semantic: np.ndarray
    instance: np.ndarray
    instance_classes: np.ndarray
    instance_scores: np.ndarray
    object_scores: np.ndarray
    crowded: bool


class _Scene(NamedTuple):
    """Per voxel: its position, class probabilities, their sum over the things, and its vote. Masks cover `reached`."""

    xyz: np.ndarray
    semantic: np.ndarray
    is_thing: np.ndarray
    centres: np.ndarray | None
    reached: np.ndarray


class _Candidates(NamedTuple):
    """C possible objects: mask `probabilities` [C, reached], and `scores` [C, things] for each thing class."""

    probabilities: np.ndarray
    scores: np.ndarray

    @property
    def masks(self) -> np.ndarray:
        return self.probabilities > 0.5

    def take(self, index: np.ndarray) -> "_Candidates":
        return _Candidates(self.probabilities[index], self.scores[index])


def extract_instances(output: PanopticOutput, settings: InstanceSettings | None = None) -> list[SceneInstances]:
    """Decode the final prediction of each scene in a batch."""
    settings = InstanceSettings() if settings is None else settings
    final = output.predictions[-1]
    # Scans are mostly background, which no mask reaches. Only the other voxels' masks are fetched and worked on.
    strongest = _to_host(final.mask_logits.amax(1))
    reached = np.flatnonzero(expit(strongest) > _LEAST_MASK_PROBABILITY)
    xyz, semantic = _to_host(output.xyz), _to_host(output.semantic_logits.float().softmax(1))
    masks, classes = _to_host(final.mask_logits[reached]), _to_host(final.class_logits.float().softmax(2))[..., :-1]
    ious = None if final.iou_logits is None else _to_host(final.iou_logits.float().sigmoid())
    require(
        all(np.isfinite(values).all() for values in (semantic, strongest, classes, 0 if ious is None else ious)),
        "The model's output holds NaN or infinity: its weights have diverged, or its input is far out of range.",
    )
    things, used, results = np.array(output.thing_classes), output.used.cpu().numpy(), []
    for b, (start, end) in enumerate(pairwise(output.offsets.tolist())):
        ours = slice(*np.searchsorted(reached, [start, end]))
        centres = None if output.centres is None else _to_host(output.centres[start:end])
        is_thing = semantic[start:end].T[things].sum(axis=0)
        scene = _Scene(xyz[start:end], semantic[start:end], is_thing, centres, reached[ours] - start)
        expected_iou = None if ious is None else ious[b, used[b]]
        probabilities = expit(masks[ours].T[used[b]])
        found = _candidates(
            probabilities, classes[b, used[b]], expected_iou, xyz[reached[ours]], settings.split_distance
        )
        best_masks, best_things, best_scores = _scored_masks(found, settings)
        whole_masks = np.zeros((len(best_masks), end - start), bool)
        whole_masks[:, scene.reached] = best_masks
        objects = _objects(found, min(settings.min_score, USUAL.min_score), settings.max_overlap)
        crowded = _is_crowded(objects, scene, used.shape[1], settings.min_object_voxels)
        objects = objects.take(objects.scores.max(1) >= settings.min_score)  # They come best first.
        labelling = _panoptic(objects, found, scene, things, settings)
        results.append(SceneInstances(whole_masks, things[best_things], best_scores, *labelling, crowded))
    return results


def _to_host(values: torch.Tensor) -> np.ndarray:
    return values.detach().float().cpu().numpy()


def _candidates(
    probabilities: np.ndarray, classes: np.ndarray, ious: np.ndarray | None, xyz: np.ndarray, split: float | None
) -> _Candidates:
    """The non-empty masks, or their parts, by falling best score."""
    masks, scores = [], []
    for query, probability in enumerate(probabilities):
        rows = np.flatnonzero(probability > 0.5)
        if not len(rows):
            continue
        for part in [rows] if split is None else [rows[members] for members in connected_parts(xyz[rows], split)]:
            mask = probability
            if split is not None:
                mask = np.zeros_like(probability)
                mask[part] = probability[part]
            # A predicted IoU belongs to the whole mask, so its parts share it.
            expected_iou = 1.0 if ious is None else ious[query] * len(part) / len(rows)
            masks.append(mask)
            scores.append(classes[query] * probability[part].mean() * expected_iou)
    if not masks:
        return _Candidates(probabilities[:0], classes[:0])
    order = np.argsort(-np.max(scores, axis=1), kind="stable")
    return _Candidates(np.stack([masks[c] for c in order]), np.stack(scores)[order])


def _scored_masks(found: _Candidates, settings: InstanceSettings) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The best (mask, thing class, score) triples."""
    if settings.duplicate_iou is not None:
        found = found.take(_distinct(found.masks, settings.duplicate_iou))
    best = np.argsort(-found.scores, axis=None, kind="stable")[: settings.max_masks or len(found.scores)]
    mask, thing = np.divmod(best, found.scores.shape[1])
    return found.masks[mask], thing, found.scores[mask, thing]


def _distinct(masks: np.ndarray, duplicate_iou: float) -> np.ndarray:
    """Non-maximum suppression among `masks` [C, n], which come best first."""
    inside = masks[:, masks.any(0)].astype(np.float32)
    common = inside @ inside.T
    sizes = common.diagonal()
    duplicates = common > duplicate_iou * (sizes[:, None] + sizes - common)
    kept = np.zeros(len(masks), dtype=bool)
    for c in range(len(masks)):
        kept[c] = not duplicates[c, kept].any()
    return np.flatnonzero(kept)


def _objects(found: _Candidates, min_score: float, max_overlap: float) -> _Candidates:
    """The good candidates that add mostly new voxels to the better ones."""
    covered, kept = np.zeros(found.probabilities.shape[1], dtype=bool), np.zeros(len(found.scores), dtype=bool)
    for c, (mask, score) in enumerate(zip(found.masks, found.scores.max(1).tolist(), strict=True)):
        if score >= min_score and np.count_nonzero(covered & mask) / np.count_nonzero(mask) <= max_overlap:
            kept[c] = True
            covered |= mask
    return found.take(kept)


def _is_crowded(objects: _Candidates, scene: _Scene, num_queries: int, smallest: int) -> bool:
    """Whether things are left without an object while half the queries are taken, or are too many for the rest."""
    missed = scene.is_thing > _SURELY_A_THING
    missed[scene.reached[objects.masks.any(axis=0)]] = False
    spare = num_queries - len(objects.scores)
    if 2 * spare <= num_queries:
        return bool(missed.sum() >= smallest)
    if len(objects.scores) and missed.sum() > spare * objects.masks.sum(axis=1).max():  # They may touch, as crowns do.
        return True
    return bool(missed.sum() > spare * smallest and count_patches(scene.xyz, missed, smallest) > spare)


def _panoptic(
    objects: _Candidates, found: _Candidates, scene: _Scene, things: np.ndarray, settings: InstanceSettings
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The fields of `SceneInstances` from `semantic` to `object_scores`."""
    classes, scores, smallest = things[objects.scores.argmax(1)], objects.scores.max(1), settings.min_object_voxels
    label, instance = scene.semantic.argmax(1), np.full(len(scene.xyz), -1)
    if len(scores) and len(scene.xyz) >= max(smallest, 2):
        needed = np.maximum(1 - scene.is_thing[scene.reached], _LEAST_MASK_PROBABILITY)
        claims = np.where(objects.probabilities > needed, objects.probabilities * scores[:, None], -1)
        instance[scene.reached] = np.where(claims.max(0) >= 0, claims.argmax(0), -1)
        label = np.where(instance >= 0, classes[instance], label)

    segment = np.where(instance >= 0, scene.semantic.shape[1] + instance, label)
    source = source_rows_without_specks(scene.xyz, segment, smallest)
    label, instance = label[source], instance[source]
    left, instance[instance >= 0] = np.unique(instance[instance >= 0], return_inverse=True)
    centres = None if scene.centres is None else scene.centres[scene.reached]
    seen = instance[scene.reached], found.probabilities, scene.xyz[scene.reached], centres
    trusted = object_scores(scores[left], *seen, smallest)
    kept = (trusted >= settings.min_score) | (settings.min_score <= USUAL.min_score)
    instance = np.append(np.where(kept, np.cumsum(kept) - 1, -1), -1)[instance]
    return label, instance, classes[left][kept], scores[left][kept], trusted[kept]
