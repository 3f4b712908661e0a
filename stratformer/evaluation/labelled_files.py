"""Scores files that already hold predictions, whichever program wrote them."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from stratformer._files import PathLike
from stratformer.checkpoint.format import read_description
from stratformer.checkpoint.settings import EvaluationSettings
from stratformer.data.classes import ClassMap
from stratformer.data.content import ContentHash
from stratformer.data.fields import describe_fields, scalar_field, whole_numbers
from stratformer.data.preprocessing import Preprocessing
from stratformer.data.setup import DataSetup
from stratformer.errors import InputError, some_of
from stratformer.evaluation.pairing import pair_rows
from stratformer.evaluation.results import check_results, write_results
from stratformer.evaluation.scores import Evaluation
from stratformer.evaluation.truth import check_classifications, mark_trained_on
from stratformer.inference.tiles.voting import Segmentation, instance_masks
from stratformer.io import open_cloud
from stratformer.settings import require
from stratformer.slots import require_consent
from stratformer.structures.cloud import PointCloud, field_key
from stratformer.survey.paths import distinct_names, find_inputs

Paths = PathLike | Sequence[PathLike]


def score(
    inputs: Paths,
    *,
    checkpoint: PathLike | None = None,
    experiment: Mapping[str, Any] | None = None,
    truth: Paths | None = None,
    field: str = "pred_label",
    label_field: str | None = None,
    instance_field: str | None = None,
    checked: bool = False,
    output: PathLike | None = None,
    overwrite: bool = False,
    allow_import: bool = False,
) -> dict[str, Any]:
    """Score files, folders or patterns, and return the content of metrics.json.

    Args:
        checkpoint, experiment: one of them gives the classes and the truth's fields. The second is a composed config.
        truth: the files with the truth, paired by name. By default it is in the inputs.
        field: the field with the predicted codes.
        checked: people have checked a classification that `predict` wrote, so it is the truth now.
        output: a folder for metrics.json and the report.
    """
    if output is not None:
        check_results(Path(output), overwrite, "--overwrite")
    classes, preprocessing, settings, trained_on = _describe(checkpoint, experiment, allow_import)
    pairs = _pairs(inputs, truth)
    label_field = label_field or preprocessing.label_field
    require(
        truth is not None or field_key(field) != field_key(label_field),
        f"The field '{field}' would be scored against itself. Name the truth with --truth.",
    )
    if instance_field is None and any(_has_instances(path) for path, _ in pairs.values()):
        instance_field = preprocessing.instance_field
    require(not instance_field or bool(classes.things), "--instance-field needs a class with `thing: true`.")
    preprocessing = replace(
        preprocessing, label_field=label_field, instance_field=instance_field, superpoint_field=None
    )

    evaluation = Evaluation(
        classes, bool(instance_field), "files", settings.min_instance_points, settings.metrics, output is not None
    )
    strangers: Counter[int] = Counter()
    for name, (path, truth_path) in pairs.items():
        strangers += _add_file(evaluation, name, path, truth_path, preprocessing, field)
    if strangers:
        codes = some_of([f"{code} ({count:,} points)" for code, count in strangers.most_common()], 12)
        problem = f"These codes in '{field}' belong to no class: {codes}."
        known = "; ".join(f"{name} {list(own)}" for name, own in zip(classes.names, classes.codes, strict=True))
        require(evaluation.confusion.any(), f"{problem} Nor does any other. Check --field; the classes are {known}.")
        evaluation.notes.append(f"{problem} They count as errors.")
    if not checked:
        remedy = "Name the original files with --truth, or pass --checked if people have checked every point."
        check_classifications(evaluation, {name: path for name, (_, path) in pairs.items()}, label_field, remedy)
    mark_trained_on(evaluation, [name for name, facts in evaluation.facts.items() if facts["hash"] in trained_on])

    metrics = evaluation.to_dict(split=None, checkpoint=None)
    if output is not None:
        write_results(Path(output), evaluation, metrics, preprocessing)
    return metrics


def _describe(
    checkpoint: PathLike | None, experiment: Mapping[str, Any] | None, allow_import: bool
) -> tuple[ClassMap, Preprocessing, EvaluationSettings, set[str]]:
    """The classes, the names of the truth's fields, the evaluation's settings and the scans that were trained on."""
    if experiment is not None and checkpoint is None:
        setup = DataSetup(experiment["data"])
        return setup.classes, setup.preprocessing, EvaluationSettings(**experiment.get("evaluation", {})), set()
    if checkpoint is None or experiment is not None:
        raise InputError("Give either a checkpoint or an experiment, to take the classes from.")
    stored = read_description(os.fspath(checkpoint), allow_import)
    require_consent(stored["evaluation"], allow_import)
    preprocessing = Preprocessing.from_dict({**stored["preprocessing"], "features": ["constant"], "weights": None})
    settings = EvaluationSettings(**stored["evaluation"])
    return ClassMap.from_dict(stored["classes"]), preprocessing, settings, set(stored["trained_on"])


def _pairs(inputs: Paths, truth: Paths | None) -> dict[str, tuple[Path, Path]]:
    """By scene, the file with its predictions and that with its truth."""
    predicted = _scenes(inputs)
    true = predicted if truth is None else _scenes(truth)
    if len(true) == len(predicted) == 1:
        true = dict(zip(predicted, true.values(), strict=True))
    if unmatched := sorted(predicted.keys() ^ true.keys()):
        missing = "truth" if unmatched[0] in predicted else "prediction"
        raise InputError(f"The scene '{unmatched[0]}' has no {missing}. Files are paired by name, without extension.")
    return {name: (path, true[name]) for name, path in predicted.items()}


def _scenes(paths: Paths) -> dict[str, Path]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    names, problems = find_inputs([os.fspath(path) for path in listed])
    require(names and not problems, " ".join(problems) or "Name the files to score.")
    scenes: dict[str, Path] = {}
    for path, relative in distinct_names(names).items():
        name = relative.with_suffix("").as_posix().removesuffix(".copc")  # `predict` drops that from a name.
        if scenes.setdefault(name, path) != path:
            raise InputError(f"{scenes[name]} and {path} would both be the scene '{name}'. Leave one out.")
    return scenes


def _has_instances(path: Path) -> bool:
    with open_cloud(path) as reader:
        return "pred_instance" in next(reader.chunks(1)).fields


def _add_file(
    evaluation: Evaluation, name: str, path: Path, truth_path: Path, preprocessing: Preprocessing, field: str
) -> Counter[int]:
    """Count a scene. Returns how many scored points have each predicted code that is of no class."""
    classes = evaluation.classes
    truth = _read(truth_path, lambda cloud: preprocessing.annotations(cloud, str(truth_path), classes.for_scene(name)))
    found = _read(path, lambda cloud: _predictions(cloud, str(path), field, evaluation.with_instances))
    found["labels"] = np.full(len(found["xyz"]), -1)
    for index, codes in enumerate(classes.codes):
        found["labels"][np.isin(found["codes"], codes)] = index

    sizes = [len(columns["xyz"]) for columns in (found, truth)]
    require(
        sizes[0] == sizes[1],
        f"{path} has {sizes[0]:,} rows, but {truth_path} has {sizes[1]:,}. They must hold the same points.",
    )
    ours, theirs = ([side[key] for key in ("instances", "labels") if key in truth] for side in (found, truth))
    if (rows := pair_rows(found["xyz"], truth["xyz"], ours, theirs, preprocessing.voxel_size)) is None:
        raise InputError(
            f"{path} and {truth_path} do not hold the same points, in any order of their rows. "
            "Give the truth of this very scan, in the same coordinates and unit."
        )
    result = Segmentation(found["labels"][rows], found["scores"][rows])
    if evaluation.with_instances:
        result = _with_instances(result, np.where(np.isin(result.labels, classes.things), found["instances"][rows], -1))
    evaluation.add_scene(name, result, truth["labels"], truth.get("instances"), truth["xyz"])
    (content := ContentHash()).add(truth["xyz"])
    evaluation.facts[name]["hash"] = content.digest
    codes = found["codes"][rows][(result.labels < 0) & (truth["labels"] != -1)]
    return Counter(codes[codes != -1].tolist())


def _read(path: Path, columns: Callable[[PointCloud], dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    with open_cloud(path) as reader:
        parts = [{"xyz": chunk.xyz, **columns(chunk)} for chunk in reader.chunks()]
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def _predictions(cloud: PointCloud, source: str, field: str, with_instances: bool) -> dict[str, np.ndarray]:
    columns = {"scores": np.ones(len(cloud), np.float32)}
    if "pred_score" in cloud.fields:
        columns["scores"] = np.where(cloud.missing("pred_score"), 0, scalar_field(cloud, "pred_score", source))
    for key, name in {"codes": field, **({"instances": "pred_instance"} if with_instances else {})}.items():
        remedy = "Run `stratformer predict` on it" + ", or name the predicted classes with --field" * (key == "codes")
        require(name in cloud.fields, f"{source} has no field '{name}': {describe_fields(cloud)}. {remedy}.")
        columns[key] = whole_numbers(cloud, name, source)
    return columns


def _with_instances(result: Segmentation, ids: np.ndarray) -> Segmentation:
    """An instance is the points of one class that share an id. Its score is their mean score."""
    inside = ids >= 0
    keys, instance = np.unique(np.stack([ids[inside], result.labels[inside]]), axis=1, return_inverse=True)
    instances = np.full(len(ids), -1)
    instances[inside] = instance.reshape(-1)
    masks = instance_masks(instances, keys.shape[1])
    scores = masks @ result.scores.astype(np.float64) / np.diff(masks.indptr)
    return replace(result, instances=instances, masks=masks, mask_classes=keys[1], mask_scores=scores)
