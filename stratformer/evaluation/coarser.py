"""Scoring a model on other classes than its own: the same with other codes, or coarser ones."""

from dataclasses import replace

import numpy as np

from stratformer.data.classes import ClassMap
from stratformer.inference.tiles.voting import Segmentation
from stratformer.settings import require


def class_targets(model: ClassMap, scored: ClassMap) -> np.ndarray:
    """For each class of the model the scored class that it counts as, or -1 if its codes are ignored.

    That is the class whose `from` or name names it, or else the one that it came from, or the one with its codes.
    """
    if model.names == scored.names:
        return np.arange(len(model))
    targets = []
    for name, codes, parents in zip(model.names, model.codes, model.origins, strict=True):
        found = [index for index, origins in enumerate(scored.origins) if name in origins]
        found = found or [index for index, own in enumerate(scored.names) if own in parents]
        found = found or [index for index, own in enumerate(scored.codes) if set(codes) & set(own)]
        require(
            len(found) == 1 or (not found and set(codes) <= set(scored.ignore)),
            f"data.classes must put each of the model's classes ({', '.join(model.names)}) into one class, but "
            f"'{name}' is in {len(found)}. Give that class its codes {list(codes)}, or `from: [{name}, ...]`.",
        )
        targets.append(found[0] if found else -1)
    for index, name in enumerate(scored.names):
        require(
            index in targets,
            f"The model cannot predict '{name}' of data.classes: its classes are {', '.join(model.names)}. "
            "Say with `from: [...]` which of them count as it, or move its codes to data.ignore.",
        )
    return np.array(targets)


def coarsened(result: Segmentation, targets: np.ndarray) -> Segmentation:
    """The result with each class replaced by its target."""
    if np.array_equal(targets, np.arange(len(targets))):
        return result
    labels = np.append(targets, -1)[result.labels]
    if result.masks is None or result.instances is None or result.mask_scores is None:
        return replace(result, labels=labels)
    # The decoder offers one mask under several classes. Where those are now one, only the best offer stays.
    classes, best = targets[result.mask_classes], {}
    for mask in np.argsort(result.mask_scores, kind="stable"):
        best[classes[mask], np.sort(result.masks[[mask]].indices).tobytes()] = mask
    kept = np.array(sorted(mask for mask in best.values() if classes[mask] >= 0), int)
    masks = {"masks": result.masks[kept], "mask_classes": classes[kept], "mask_scores": result.mask_scores[kept]}
    return replace(result, labels=labels, instances=np.where(labels < 0, -1, result.instances), **masks)
