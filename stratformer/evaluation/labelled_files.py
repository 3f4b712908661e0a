"""Scores files that already hold predictions, whichever program wrote them."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from stratformer.data.features.builtin import describe_fields, scalar_field
from stratformer.data.preprocessing import Preprocessing, as_ids
from stratformer.errors import InputError
from stratformer.evaluation.scores import Evaluation
from stratformer.inference.tiles.voting import Segmentation, instance_masks
from stratformer.io import open_cloud
from stratformer.structures.cloud import field_key


def score_file(
    evaluation: Evaluation, name: str, path: Path, truth_path: Path, preprocessing: Preprocessing, field: str
) -> None:
    """Add the predictions in `path`, whose classes are in `field`, against the truth in `truth_path`, row by row."""
    classes, preprocessing = evaluation.classes, replace(preprocessing, superpoint_field=None)
    if not evaluation.with_instances:
        preprocessing = replace(preprocessing, instance_field=None)
    parts = [preprocessing.annotations(chunk, str(truth_path), classes) for chunk in open_cloud(truth_path).chunks()]
    truth = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    columns = _read_columns(path, [field, "pred_instance"] if evaluation.with_instances else [field])
    if len(columns[field]) != len(truth["labels"]):
        raise InputError(
            f"{path} has {len(columns[field]):,} rows, but {truth_path} has {len(truth['labels']):,}. "
            "Predictions and truth must have the same rows in the same order."
        )
    labels = np.full(len(columns[field]), -1)  # A code outside the class map is nobody's class, and an error.
    for index, codes in enumerate(classes.codes):
        labels[np.isin(columns[field], codes)] = index
    scored = (labels >= 0) & (truth["labels"] >= 0)
    may_be_copied = path == truth_path and field_key(preprocessing.label_field) == "classification"
    if may_be_copied and scored.any() and (labels == truth["labels"])[scored].all():
        warnings.warn(
            f"{path}: the classification equals the prediction at every point. If `predict --classification` wrote "
            "it, it is not the truth: name the original files with --truth.",
            stacklevel=1,
        )
    result = Segmentation(labels, columns.get("pred_score", np.ones(len(labels), np.float32)))
    if evaluation.with_instances:
        is_thing = np.isin(labels, classes.things)
        result = _with_instances(
            result, np.where(is_thing, as_ids(columns["pred_instance"], str(path), "instance"), -1)
        )
    evaluation.add_scene(name, result, truth["labels"], truth.get("instances"))


def has_instances(path: Path) -> bool:
    return "pred_instance" in next(open_cloud(path).chunks(1)).fields


def _read_columns(path: Path, names: list[str]) -> Mapping[str, np.ndarray]:
    """The named fields, and `pred_score` if there is one."""
    parts = []
    for chunk in open_cloud(path).chunks():
        for name in names:
            if name not in chunk.fields:
                raise InputError(
                    f"{path} has no field '{name}': {describe_fields(chunk)}. "
                    "Run `stratformer predict` on it, or name the predicted classes with --field."
                )
        present = [name for name in (*names, "pred_score") if name in chunk.fields]
        parts.append({name: scalar_field(chunk, name, str(path)).copy() for name in present})
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _with_instances(result: Segmentation, ids: np.ndarray) -> Segmentation:
    """An instance is the points of one class that share an id. Its score is their mean score."""
    inside = ids >= 0
    keys, instance = np.unique(np.stack([ids[inside], result.labels[inside]]), axis=1, return_inverse=True)
    instances = np.full(len(ids), -1)
    instances[inside] = instance.reshape(-1)
    masks = instance_masks(instances, keys.shape[1])
    scores = masks @ result.scores.astype(np.float64) / np.diff(masks.indptr)
    return replace(result, instances=instances, masks=masks, mask_classes=keys[1], mask_scores=scores)
