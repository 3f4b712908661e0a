"""From the plain `data` config to a source, its classes, its preprocessing and its checked, prepared scenes."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import MISSING, fields, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from stratformer._files import digest
from stratformer.data import review
from stratformer.data.augment.pipeline import Augmentations
from stratformer.data.classes import ClassMap
from stratformer.data.content import code_hash, name_hash
from stratformer.data.preprocessing import Preprocessing
from stratformer.data.sampling.training_set import Sampling, TrainingSet
from stratformer.data.sampling.validation import Validation, choose_validation
from stratformer.data.sources import open_dataset, stored_description
from stratformer.data.sources.scenes import Scene, SceneDataset, StripScene
from stratformer.data.store.cache import Cache, open_cache
from stratformer.data.store.preparation import read_survey, upgrade_blocks, write_blocks, write_survey
from stratformer.data.store.prepared import PreparedScene
from stratformer.data.store.statistics import Survey
from stratformer.errors import InputError
from stratformer.settings import reject_unknown, require
from stratformer.slots import TARGET
from stratformer.structures.cloud import field_key

log = logging.getLogger(__name__)

_OWN_KEYS = ("root", "dataset", "classes", "ignore", "recode", "augment", "cache_dir")
_AS_AT_FIRST = (("unit", None), ("unit", 1.0), ("voxel_point", "first"))


class DataSetup:
    """Everything that the `data` config describes. Building it checks the settings and touches no folder."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        known = [*_OWN_KEYS, *(setting.name for part in (Preprocessing, Sampling) for setting in fields(part))]
        reject_unknown(config, [key for key in known if key not in ("scale", "weights")], "data")
        self.config = {"dataset": {"kind": "folder"}, **config}
        self.dataset = open_dataset(self.config["dataset"], config.get("root"))
        self.classes = _class_map(config, self.dataset)
        self.preprocessing = _preprocessing(config, self.classes)
        self._sampling = Sampling(**_arguments(Sampling, config))
        self._sampling.balanced_classes(self.classes)  # raises on an unknown name
        self._augmentations = Augmentations(config.get("augment"))
        self._surveys: dict[str, dict[Scene, Survey]] = {}

    def prepare(self, seed: int) -> TrainingSet:
        """Checks every row of every file and prepares the training scenes. All ranks may call it at once."""
        # Listing comes first, so that a missing folder is reported before any long wait.
        splits = {split: self.dataset.scenes(split) for split in ("train", *self.dataset.held_out_splits())}
        self._settled = self.dataset.settled()
        for rule in self.classes.recode:
            used = any(rule.applies_to(scene.name) for scenes in splits.values() for scene in scenes)
            require(used, f"data.recode: {rule.files} matches no scene. One is named '{splits['train'][0].name}'.")
        train = splits.pop("train")
        if self.preprocessing.unit is None:
            unit = review.common_unit({scene.location: scene.unit for scene in train})
            self.preprocessing = replace(self.preprocessing, unit=unit)
        with self._cache(train) as cache:
            results = cache.map(partial(self._prepare_scene, cache), train, "Preparing train")
        self._review("train", train, [survey for survey, _ in results])
        for split, scenes in splits.items():
            self._survey(split, scenes)
        review.require_apart(self._surveys)
        if self.config.get("up_axis") is None:
            review.require_upright(self._surveys, self.preprocessing)
        prepared = [scene for _, scene in results if scene is not None]
        review.require_fitting_voxels(prepared, self.preprocessing.voxel_size)
        for index in np.flatnonzero(np.sum([scene.survey.label_counts for scene in prepared], axis=0) == 0):
            log.warning("Class '%s' has no points in the train split.", self.classes.names[index])
        self._samples = TrainingSet(
            prepared, self.classes, self.preprocessing, self._sampling, self._augmentations, seed
        )
        return self._samples

    def validation(self, max_points: int | None = None) -> Validation:
        """Returns copies of the val scenes or, if they have more than `max_points` rows, of a fixed sample of them."""
        if "val" not in self._surveys:
            self._survey("val", self.dataset.scenes("val"))
        scenes, surveys = list(self._surveys["val"]), list(self._surveys["val"].values())
        with self._cache(scenes) as cache:
            return choose_validation(scenes, surveys, max_points, self.preprocessing, cache)

    @property
    def trained_on(self) -> list[str]:
        """The content hashes of the training scenes, once prepared."""
        used = ((scene, survey) for scene, survey in self._surveys["train"].items() if survey.points)
        return sorted({scene.content_hash if isinstance(scene, StripScene) else each.content for scene, each in used})

    @property
    def fingerprint(self) -> str:
        """Changes with the points and the label counts of the train and val splits, once prepared."""
        splits = (self._surveys[split].values() for split in ("train", "val"))
        return digest([[(each.content, each.label_counts) for each in surveys] for surveys in splits])

    def for_checkpoint(self) -> dict[str, Any]:
        """The checkpoint's fields that describe the prepared data, with hashes for the names of files."""
        names = [scene.name for surveys in self._surveys.values() for scene in surveys]
        rules = [
            replace(rule, files=tuple(map(name_hash, filter(rule.applies_to, names)))) if rule.files else rule
            for rule in self.classes.recode
        ]
        return {
            "preprocessing": self.preprocessing,
            "classes": replace(self.classes, recode=tuple(rules)),
            "dataset": stored_description({**self.config["dataset"], **self._settled}),
            "statistics": self._samples.statistics,
        }

    def _cache(self, scenes: Sequence[Scene]) -> AbstractContextManager[Cache]:
        # Entries hold neither class names nor measured features, so they outlive changes to those. Settings that came
        # after the first release count only where they are used, so that its entries are still found.
        preprocessing, dataset = self.preprocessing, self.config["dataset"]
        kept = [feature.identity() for feature in preprocessing.parts if feature.stored or feature.has("fit")]
        stored = preprocessing.to_dict() | {"features": [part for at, part in enumerate(kept) if part not in kept[:at]]}
        stored = {key: value for key, value in stored.items() if key != "weights" and (key, value) not in _AS_AT_FIRST}
        source = dataset.get("kind")
        if dataset.get(TARGET):  # Scenes that name no files may still come from the root.
            source = [dataset, code_hash(type(self.dataset)), str(Path(str(self.config.get("root") or "/")).resolve())]
        settings = [stored, source, self.classes.codes, self.classes.ignore, self.classes.things]
        recoded = [self.classes.to_dict()["recode"], self.classes.names] if self.classes.recode else []
        return open_cache(scenes, settings + recoded, self.config.get("cache_dir"))

    def _prepare_scene(self, cache: Cache, scene: Scene) -> tuple[Survey, PreparedScene | None]:
        steps = (partial(step, scene, self.preprocessing, self.classes) for step in (write_blocks, upgrade_blocks))
        folder = cache.entry(scene, "blocks", *steps)  # type: ignore[arg-type]
        survey = read_survey(folder)
        return survey, PreparedScene(scene.name, folder, in_memory=not cache.persistent) if survey.points else None

    def _survey(self, split: str, scenes: list[Scene]) -> None:
        def survey(scene: Scene) -> Survey:
            classes = self.classes if split != "test" or self._has_labels(scene) else None
            build = partial(write_survey, scene, self.preprocessing, classes)
            return read_survey(cache.entry(scene, ["survey", classes is None], build))

        with self._cache(scenes) as cache:
            self._review(split, scenes, cache.map(survey, scenes, f"Checking {split}"))

    def _has_labels(self, scene: Scene) -> bool:
        return scene.labelled and any(self.preprocessing.label_field in c.fields for c in islice(scene.chunks(1), 1))

    def _review(self, split: str, scenes: Sequence[Scene], surveys: Sequence[Survey]) -> None:
        self._surveys[split] = dict(zip(scenes, surveys, strict=True))
        review.review_split(split, self._surveys[split], self.preprocessing.label_field)


def _class_map(config: Mapping[str, Any], dataset: SceneDataset) -> ClassMap:
    if config.get("classes") is not None:
        return ClassMap.from_dict(config)
    if dataset.classes is None:
        raise InputError("data.classes is not set. Give experiment=NAME, or let `stratformer inspect DIR` write one.")
    given = {key: config[key] for key in ("ignore", "recode") if config.get(key)}
    return ClassMap.from_dict(dataset.classes.to_dict() | given)


def _preprocessing(config: Mapping[str, Any], classes: ClassMap) -> Preprocessing:
    unset = {key: config.get(key) or default for key, default in (("up_axis", "z"), ("voxel_point", "first"))}
    preprocessing = Preprocessing(**_arguments(Preprocessing, {**config, **unset}))
    require(
        preprocessing.instance_field is None or bool(classes.things),
        "data.instance_field is set, but no class has instances. Add `thing: true` in data.classes.",
    )
    if field_key(preprocessing.label_field) != "classification":
        return preprocessing
    # Some surveys use a noise code for a class of their own.
    claimed = {code for codes in classes.codes for code in codes}
    claimed |= {code for rule in classes.recode for code, names in rule.codes.items() if names}
    return replace(preprocessing, noise_codes=tuple(code for code in preprocessing.noise_codes if code not in claimed))


def _arguments(part: type, config: Mapping[str, Any]) -> dict[str, Any]:
    for setting in fields(part):
        is_set = setting.default is not MISSING or config.get(setting.name) is not None
        require(is_set, f"data.{setting.name} is not set. `stratformer inspect DIR` proposes a value.")
    return {setting.name: config[setting.name] for setting in fields(part) if setting.name in config}
