"""From a panoptic model's output to scored masks and to a disjoint labelling."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from stratformer.checkpoint.settings import InstanceSettings
from stratformer.inference.instances.confidence import USUAL, object_scores, overlaps
from stratformer.inference.instances.parts import connected_parts, count_patches, source_rows_without_specks
from stratformer.models.heads.decoder.output import PanopticOutput
from stratformer.settings import require

# A voxel joins an object if its mask and the semantic head together favour that, but never below this mask value.
_LEAST_MASK_PROBABILITY = 0.1
_SURELY_A_THING = 0.9
_NO_MASKS = np.zeros((0, 0), bool), np.zeros(0, np.int64), np.zeros(0, np.float32)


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


def extract_instances(
    output: PanopticOutput,
    settings: InstanceSettings | None = None,
    positions: Sequence[np.ndarray] = (),
    with_masks: bool = True,
) -> list[SceneInstances]:
    """Decode the final prediction of each scene in a batch.

    Args:
        positions: each scene's `Sample.xyz`, for speed: a feature may have found its neighbours already.
        with_masks: also list the overlapping masks, which only AP needs.
    """
    settings = InstanceSettings() if settings is None else settings
    final = output.predictions[-1]
    # Scans are mostly background, which no mask reaches. Only the other voxels' masks are fetched and worked on.
    strongest = _to_host(final.mask_logits.amax(1))
    reached = np.flatnonzero(strongest > np.log(_LEAST_MASK_PROBABILITY / (1 - _LEAST_MASK_PROBABILITY)))
    xyz, semantic = _to_host(output.xyz), _to_host(class_probabilities(output.semantic_logits))
    masks = _to_host(final.mask_logits[reached].float().sigmoid())
    classes = _to_host(final.class_logits.float().softmax(2))[..., :-1]
    ious = None if final.iou_logits is None else _to_host(final.iou_logits.float().sigmoid())
    require(
        all(np.isfinite(values).all() for values in (semantic, strongest, classes, 0 if ious is None else ious)),
        "The model's output holds NaN or infinity: its weights have diverged, or its input is far out of range.",
    )
    things, used, results = np.array(output.thing_classes), output.used.cpu().numpy(), []
    for b, (start, end) in enumerate(pairwise(output.offsets.tolist())):
        ours = slice(*np.searchsorted(reached, [start, end]))
        centres = None if output.centres is None else _to_host(output.centres[start:end])
        points, is_thing = positions[b] if positions else xyz[start:end], semantic[start:end].T[things].sum(axis=0)
        scene = _Scene(points, semantic[start:end], is_thing, centres, reached[ours] - start)
        expected_ious = None if ious is None else ious[b, used[b]]
        found = _candidates(masks[ours].T[used[b]], classes[b, used[b]], expected_ious, scene, settings)
        best, kinds, scores = _scored_masks(found, scene, things, settings) if with_masks else _NO_MASKS
        objects = _objects(found, min(settings.min_score, USUAL.min_score), settings.max_overlap)
        crowded = _is_crowded(objects, scene, used.shape[1], settings.min_object_voxels)
        objects = objects.take(objects.scores.max(1) >= settings.min_score)  # They come best first.
        labelling = _panoptic(objects, found, scene, things, settings)
        results.append(SceneInstances(best, kinds, scores, *labelling, crowded))
    return results


def class_probabilities(logits: torch.Tensor) -> torch.Tensor:
    """The softmax of [n, classes], which torch takes several times faster along the first axis."""
    return logits.float().T.softmax(0).T


def _to_host(values: torch.Tensor) -> np.ndarray:
    return values.detach().float().cpu().numpy()


def _candidates(
    probabilities: np.ndarray, classes: np.ndarray, ious: np.ndarray | None, scene: _Scene, settings: InstanceSettings
) -> _Candidates:
    """The non-empty masks, or their parts, by falling best score."""
    whole_sizes = (probabilities > 0.5).sum(axis=1, dtype=np.float32)
    queries = np.flatnonzero(whole_sizes)
    if (distance := settings.split_distance) is None or not len(queries):
        probabilities = probabilities[queries]
    else:
        parts = [_parts(probabilities[query], scene.xyz[scene.reached], distance) for query in queries]
        queries, probabilities = queries.repeat(list(map(len, parts))), np.concatenate(parts)
    masks = probabilities > 0.5
    sizes = masks.sum(axis=1, dtype=np.float32)
    quality = (probabilities * masks).sum(axis=1) / sizes
    if ious is not None:  # A predicted IoU belongs to the whole mask, so its parts share it.
        quality *= ious[queries] * sizes / whole_sizes[queries]
    found = _Candidates(probabilities, classes[queries] * quality[:, None])
    return found.take(np.argsort(-found.scores.max(axis=1), kind="stable"))


def _parts(probability: np.ndarray, xyz: np.ndarray, distance: float) -> np.ndarray:
    """[parts, n]: a mask's `probability` [n] on each of its connected parts, and 0 elsewhere."""
    part = np.full(len(xyz), -1)
    part[probability > 0.5] = connected_parts(xyz[probability > 0.5], distance)
    return probability * (part == np.arange(part.max() + 1)[:, None])


def _scored_masks(
    found: _Candidates, scene: _Scene, things: np.ndarray, settings: InstanceSettings
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The best (mask, class, score) triples."""
    if settings.duplicate_iou is not None:
        found = found.take(_distinct(found.masks, settings.duplicate_iou))
    best = np.argsort(-found.scores, axis=None, kind="stable")[: settings.max_masks or len(found.scores)]
    mask, thing = np.divmod(best, found.scores.shape[1])
    masks = np.zeros((len(mask), len(scene.xyz)), bool)
    masks[:, scene.reached] = found.masks[mask]
    return masks, things[thing], found.scores[mask, thing]


def _distinct(masks: np.ndarray, duplicate_iou: float) -> np.ndarray:
    """Non-maximum suppression among `masks` [C, n], which come best first."""
    inside = masks[:, masks.any(0)].astype(np.float32)
    common = overlaps(inside, inside)
    sizes = common.diagonal()
    duplicates = common > duplicate_iou * (sizes[:, None] + sizes - common)
    kept = np.ones(len(masks), dtype=bool)
    for c in filter(kept.__getitem__, range(len(masks))):
        kept[c + 1 :] &= ~duplicates[c, c + 1 :]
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
