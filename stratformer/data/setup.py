"""From the plain ``data`` config to a data set, its classes, its preprocessing and its checked, prepared scenes."""

from __future__ import annotations

import inspect
import logging
import pkgutil
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import MISSING, fields, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from stratformer._settings import reject_unknown
from stratformer.data.augment.pipeline import Augmentations
from stratformer.data.classes import ClassMap
from stratformer.data.preprocessing import Preprocessing
from stratformer.data.sampling.training_set import Sampling, TrainingSet
from stratformer.data.sampling.validation import Validation, choose_validation
from stratformer.data.sources.scenes import Scene, SceneDataset
from stratformer.data.store.cache import Cache, open_cache
from stratformer.data.store.preparation import read_survey, write_blocks, write_survey
from stratformer.data.store.prepared import PreparedScene
from stratformer.data.store.statistics import Survey
from stratformer.errors import InputError
from stratformer.structures.cloud import field_key

log = logging.getLogger(__name__)

# Checkpoints name their data set by these keys, so loading one never imports anything else.
DATASET_KINDS = {
    "folder": "stratformer.data.sources.folder:FolderDataset",
    "demo": "stratformer.data.demo:DemoDataset",
    "s3dis": "stratformer.data.sources.s3dis:S3DISDataset",
    "scannet": "stratformer.data.sources.scannet:ScanNetDataset",
    "pointcept": "stratformer.data.sources.pointcept:PointceptDataset",
}
_OWN_KEYS = ("root", "dataset", "classes", "ignore", "augment", "cache_dir")
_MAX_SPACING_VOXELS = 5


def open_dataset(description: Mapping[str, Any], root: str | Path | None) -> SceneDataset:
    """Builds the data set ``{"kind": name, **options}`` at ``root``, without touching the disk."""
    options = dict(description)
    kind = options.pop("kind", "folder")
    if kind not in DATASET_KINDS:
        raise InputError(f"Unknown data.dataset.kind {kind!r}. Choose from {', '.join(DATASET_KINDS)}.")
    dataset_class = pkgutil.resolve_name(DATASET_KINDS[kind])
    known = list(inspect.signature(dataset_class).parameters)[1:]
    # A config that extends another kind's inherits that kind's unset options.
    options = {key: value for key, value in options.items() if key in known or value is not None}
    reject_unknown(options, known, "data.dataset.")
    return dataset_class(root, **options)


class DataSetup:
    """Everything that the ``data`` config describes. Building it checks the settings and touches no folder."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        known = [*_OWN_KEYS, *(setting.name for part in (Preprocessing, Sampling) for setting in fields(part))]
        reject_unknown(config, known, "data.")
        self.config = {"dataset": {"kind": "folder"}, **config}
        self.dataset = open_dataset(self.config["dataset"], config.get("root"))
        self.classes = _class_map(config, self.dataset)
        self.preprocessing = _preprocessing(config, self.classes)
        self._sampling = Sampling(**_arguments(Sampling, config))
        self._sampling.balanced_classes(self.classes)  # raises on an unknown name
        self._augmentations = Augmentations(config.get("augment"))
        self._surveyed: dict[str, tuple[list[Scene], list[Survey]]] = {}
        self.batch_points = self._sampling.batch_points
        self.crop_points = min(self._sampling.crop_points, self.batch_points)

    def prepare(self, seed: int) -> TrainingSet:
        """Checks every row of every file and prepares the training scenes. All ranks may call it at once."""
        # Listing comes first, so that a missing folder is reported before any long wait.
        train = self.dataset.scenes("train")
        held_out = {split: self.dataset.scenes(split) for split in self.dataset.held_out_splits()}
        trained_on = {scene.sources for scene in train if scene.sources}
        for split, scenes in held_out.items():
            if seen := [scene.location for scene in scenes if scene.sources in trained_on]:
                log.warning("%d %s scene(s) are in the train split as well, such as %s.", len(seen), split, seen[0])
        with self._cache(train) as cache:
            results = cache.map(partial(self._prepare_scene, cache), train, "Preparing train")
        surveys = [survey for survey, _ in results]
        self._review("train", train, surveys)
        label_counts = np.sum([survey.label_counts for survey in surveys if survey.points], axis=0)
        for index in np.flatnonzero(label_counts == 0):
            log.warning(
                "Class '%s' has no points in the train split, so it cannot be learned.", self.classes.names[index]
            )
        for split, scenes in held_out.items():
            self._survey(split, scenes)
        prepared = [scene for _, scene in results if scene is not None]
        _check_units(prepared, self.preprocessing.voxel_size)
        return TrainingSet(prepared, self.classes, self.preprocessing, self._sampling, self._augmentations, seed)

    def validation(self, max_points: int | None = None) -> Validation:
        """Returns the val scenes or, if they have more than ``max_points`` rows, a fixed sample of them."""
        if max_points is not None and not (isinstance(max_points, int) and max_points > 0):
            raise InputError(f"validation.max_points must be a positive whole number or null, not {max_points!r}.")
        scenes, surveys = self._surveyed.get("val") or self._survey("val", self.dataset.scenes("val"))
        with self._cache(scenes) as cache:
            return choose_validation(scenes, surveys, max_points, self.preprocessing, cache)

    def _cache(self, scenes: Sequence[Scene]) -> AbstractContextManager[Cache]:
        # Entries hold neither class names nor computed features, so they outlive changes to those.
        stored = self.preprocessing.to_dict() | {"features": list(self.preprocessing.stored_features)}
        settings = [
            stored,
            self.config["dataset"].get("kind"),
            self.classes.codes,
            self.classes.ignore,
            self.classes.things,
        ]
        return open_cache(scenes, settings, self.config.get("cache_dir"))

    def _prepare_scene(self, cache: Cache, scene: Scene) -> tuple[Survey, PreparedScene | None]:
        folder = cache.entry(scene, "blocks", partial(write_blocks, scene, self.preprocessing, self.classes))
        survey = read_survey(folder)
        return survey, PreparedScene(scene.name, folder, in_memory=not cache.persistent) if survey.points else None

    def _survey(self, split: str, scenes: list[Scene]) -> tuple[list[Scene], list[Survey]]:
        def survey(scene: Scene) -> Survey:
            classes = self.classes if split != "test" or self._has_labels(scene) else None
            build = partial(write_survey, scene, self.preprocessing, classes)
            return read_survey(cache.entry(scene, ["survey", classes is None], build))

        with self._cache(scenes) as cache:
            surveys = cache.map(survey, scenes, f"Checking {split}")
        self._review(split, scenes, surveys)
        self._surveyed[split] = scenes, surveys
        return scenes, surveys

    def _has_labels(self, scene: Scene) -> bool:
        return scene.labelled and any(self.preprocessing.label_field in c.fields for c in islice(scene.chunks(1), 1))

    def _review(self, split: str, scenes: Sequence[Scene], surveys: Sequence[Survey]) -> None:
        """Raises if the split is of no use, and warns about scenes that look wrong."""
        if split != "test" and not any(any(survey.label_counts) for survey in surveys):
            raise InputError(
                f"The {split} split has no labelled point: its files, such as {scenes[0].location}, are empty or hold "
                "only ignored codes. Check data.label_field, data.classes and data.ignore."
            )
        findings: dict[str, list[str]] = {}
        for scene, survey in zip(scenes, surveys, strict=True):
            problems = [f"the same {name} at every point" for name in survey.constant_attributes if name != "returns"]
            if not survey.points:
                problems.append("no usable points")
            elif not survey.label_counts:
                problems.append(f"no field '{self.preprocessing.label_field}' to score against")
            for problem in problems:
                findings.setdefault(problem, []).append(scene.location)
        for problem, locations in findings.items():
            log.warning("%d %s scene(s) have %s, such as %s.", len(locations), split, problem, locations[0])
        if left_out := sum(survey.rows - survey.points for survey in surveys):
            log.info("%d non-finite, withheld or noise point(s) of the %s split are left out.", left_out, split)


def _check_units(scenes: Sequence[PreparedScene], voxel_size: float) -> None:
    """Warns of data in another unit than the experiment's, on which a run would end normally and learn little."""
    spacing = np.median([scene.spacing for scene in scenes])
    width = max(np.subtract(scene.survey.high["xyz"], scene.survey.low["xyz"])[:2].max() for scene in scenes)
    if spacing > _MAX_SPACING_VOXELS * voxel_size or width < voxel_size:
        log.warning(
            f"data.voxel_size={voxel_size:g} does not suit scans that are up to {width:.3g} wide, with points "
            f"{spacing:.3g} apart. Are they in another unit? `stratformer inspect DIR` fits all lengths to the data."
        )


def _class_map(config: Mapping[str, Any], dataset: SceneDataset) -> ClassMap:
    if config.get("classes") is not None:
        return ClassMap.from_dict(config)
    if dataset.classes is None:
        raise InputError(
            "data.classes is not set. Choose an experiment=NAME, or let `stratformer inspect DIR` write one."
        )
    return ClassMap.from_dict(
        dataset.classes.to_dict() | ({"ignore": config["ignore"]} if config.get("ignore") else {})
    )


def _preprocessing(config: Mapping[str, Any], classes: ClassMap) -> Preprocessing:
    preprocessing = Preprocessing(**_arguments(Preprocessing, config))
    if preprocessing.instance_field is not None and not classes.things:
        raise InputError("data.instance_field is set, but no class has instances. Add `thing: true` in data.classes.")
    if field_key(preprocessing.label_field) != "classification":
        return preprocessing
    # Some surveys use a noise code for a class of their own.
    claimed = {code for codes in classes.codes for code in codes}
    return replace(preprocessing, noise_codes=tuple(code for code in preprocessing.noise_codes if code not in claimed))


def _arguments(part: type, config: Mapping[str, Any]) -> dict[str, Any]:
    for setting in fields(part):
        if setting.default is MISSING and config.get(setting.name) is None:
            raise InputError(f"data.{setting.name} is not set. `stratformer inspect DIR` proposes a value.")
    return {setting.name: config[setting.name] for setting in fields(part) if setting.name in config}
