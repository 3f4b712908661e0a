"""Scores of scenes, pooled over a split, and the metrics.json that records them."""

from __future__ import annotations

import json
import operator
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from stratformer._files import write_text
from stratformer.data.classes import ClassMap
from stratformer.evaluation.samples import sample_scene
from stratformer.inference.tiles.voting import Segmentation
from stratformer.metrics.slot import Counts, ScoredScene, built_in_metrics
from stratformer.ranks import gather_lists
from stratformer.settings import require
from stratformer.slots import Slot
from stratformer.structures.cloud import PointCloud
from stratformer.viz.report import commonest_confusion, object_totals, worst_scenes
from stratformer.viz.report_parts import NOT_SCORES

FORMAT_VERSION = 1


@dataclass
class Evaluation:
    """The counts of some scenes.

    Attributes:
        with_instances: whether instance and panoptic scores are included.
        own_metrics: the descriptions of the user's metrics, by any name.
        scenes: by name, each metric's counts. None for a scene without truth.
        keep_samples: keep some points of the worst scenes in `samples`, to show them.
        facts: by scene, what metrics.json records besides its scores, such as its number of points.
        notes: what a reader of the scores must know.
        seconds: the time that reading and labelling took.
        metrics: the built-in ones, then the user's.
        names: the names of their scores.
    """

    classes: ClassMap
    with_instances: bool = False
    protocol: str = "single"
    min_instance_points: int = 100
    own_metrics: Mapping[str, Any] = field(default_factory=dict)
    keep_samples: bool = False
    scenes: dict[str, list[Counts] | None] = field(default_factory=dict, init=False)
    facts: dict[str, dict[str, Any]] = field(default_factory=dict, init=False)
    samples: dict[str, PointCloud] = field(default_factory=dict, init=False)
    notes: list[str] = field(default_factory=list, init=False)
    seconds: float = field(default=0.0, init=False)

    def __post_init__(self) -> None:
        classes = self.classes
        self.metrics = built_in_metrics(len(classes), classes.things, self.with_instances, self.min_instance_points)
        self.names = [name for metric in self.metrics for name in metric.names]
        self._sampled_scores: dict[str, dict[str, Any]] = {}
        for key, description in self.own_metrics.items():
            if description is not None:
                self._add_metric(f"evaluation.metrics.{key}", description)

    def higher_is_better(self, name: str) -> bool:
        return all(getattr(metric, "higher_is_better", True) for metric in self.metrics if name in metric.names)

    def add_scene(
        self,
        name: str,
        result: Segmentation,
        labels: np.ndarray | None,
        instances: np.ndarray | None = None,
        xyz: np.ndarray | None = None,
    ) -> None:
        """Count a scene against its truth, int64 [N] each. Without truth, its scores are undefined."""
        self.facts[name] = {"points": len(result.labels)}
        if labels is None or (labels == -1).all():
            return self._insert(name, None)
        candidates = self.classes.candidates(labels) if (labels < -1).any() else None
        objects = (instances, result.instances, result.masks, result.mask_classes, result.mask_scores)
        scene = ScoredScene(name, labels.clip(min=-1), result.labels, result.scores, *objects, xyz, candidates)
        self._insert(name, [metric.count(scene) for metric in self.metrics])
        if self.keep_samples:
            self._sampled_scores[name] = self._split([name], quiet=True)[0]
            worst = worst_scenes(self._sampled_scores)[1]
            if name in worst:
                self.samples[name] = sample_scene(scene, self.classes)
            self.samples = {key: self.samples[key] for key in worst}

    @classmethod
    def pool(cls, parts: Iterable[Evaluation]) -> Evaluation:
        """One evaluation of the scenes of all parts, such as ranks or folds."""
        first, *others = parts
        pooled = replace(first)
        for part in (first, *others):
            for what in ("classes", "with_instances", "protocol", "min_instance_points", "own_metrics"):
                same = getattr(part, what) == getattr(first, what)
                require(same, f"These evaluations cannot be pooled: they differ in {what}.")
            for name, counts in part.scenes.items():
                pooled._insert(name, counts)
            pooled.facts |= part.facts
            pooled.samples |= part.samples
            pooled.notes = list(dict.fromkeys([*pooled.notes, *part.notes]))
            pooled.seconds += part.seconds
        return pooled

    def over_ranks(self, failure: Exception | None = None) -> Evaluation:
        """The scenes of all ranks. All must call this, also those without a scene; all raise one's `failure`."""
        shares = gather_lists([failure or self])
        for share in shares:
            if isinstance(share, Exception):
                raise share
        return Evaluation.pool(share for share in shares if isinstance(share, Evaluation))

    def values(self, scenes: Iterable[str]) -> dict[str, Any]:
        """All that the metrics say of these scenes, which may repeat. NaN is undefined."""
        # A fixed order gives the same sums however the scenes were shared out.
        counted = [counts for name in sorted(scenes) if (counts := self.scenes[name])]
        values: dict[str, Any] = {}
        for metric, parts in zip(self.metrics, zip(*counted, strict=True), strict=False):
            with np.errstate(divide="ignore", invalid="ignore"):
                scores = metric.scores({key: reduce(operator.add, (part[key] for part in parts)) for key in parts[0]})
            missing = [name for name in metric.names if name not in scores or np.ndim(scores[name])]
            require(not missing, f"{type(metric).__name__}.scores must return one number for each of {missing}.")
            taken = values.keys() & scores.keys()
            require(not taken, f"{type(metric).__name__}.scores returns {taken}, as another metric does. Rename it.")
            values |= scores
        size = len(self.classes)
        nothing = {"iou": np.full(size, np.nan), "confusion": np.zeros((size, size + 1), int)}
        return values or {**dict.fromkeys(self.names, np.nan), **nothing}

    @property
    def confusion(self) -> np.ndarray:
        """int64 [K, K]: points by true class (rows) and predicted class."""
        return self.values(self.scenes)["confusion"][:, :-1]

    def scores(self) -> dict[str, Any]:
        """The pooled scores: numbers, or None where undefined. `iou` is a dict by class name."""
        return self._split(self.scenes)[0]

    def to_dict(self, split: str | None, checkpoint: Any, note: str | None = None) -> dict[str, Any]:
        """The content of metrics.json. `checkpoint` is a path, a list of them if pooled, or None."""
        scores, details = self._split(self.scenes)
        scenes, about, names = {}, {}, self.classes.names
        for name in sorted(self.scenes):
            scenes[name], own = self._split([name], quiet=True)
            confusion = commonest_confusion(own["confusion"], names)
            about[name] = {**self.facts[name], **object_totals(own), "commonest_confusion": confusion}
        details |= {
            "note": " ".join(filter(None, [note, *self.notes])) or None,
            "min_instance_points": self.min_instance_points if self.with_instances else None,
            "codes": dict(zip(names, self.classes.output_codes, strict=True)),
            "scenes": about,
        }
        paths = list(map(str, checkpoint)) if isinstance(checkpoint, list) else checkpoint and str(checkpoint)
        header = {"format_version": FORMAT_VERSION, "split": split, "checkpoint": paths, "protocol": self.protocol}
        return {**header, **scores, "scenes": scenes, "details": details}

    def _add_metric(self, section: str, description: Mapping[str, Any]) -> None:
        metric = Slot(section).build(description, classes=self.classes)
        complete = isinstance(getattr(metric, "names", None), tuple | list)
        complete = complete and hasattr(metric, "count") and hasattr(metric, "scores")
        require(complete, f"{section} needs a tuple `names`, and the methods count(scene) and scores(totals).")
        for name in metric.names:
            require(name not in (*self.names, *NOT_SCORES), f"{section}: the name '{name}' is taken. Choose another.")
        self.metrics.append(metric)
        self.names += metric.names

    def _insert(self, name: str, counts: list[Counts] | None) -> None:
        require(name not in self.scenes, f"The scene '{name}' would be counted twice. Pooled scenes must all differ.")
        self.scenes[name] = counts

    def _split(self, scenes: Iterable[str], quiet: bool = False) -> tuple[dict[str, Any], dict[str, Any]]:
        """The scores and the details of these scenes, as JSON holds them."""
        with warnings.catch_warnings():
            if quiet:  # What is worth a warning for a split is normal for one scene.
                warnings.simplefilter("ignore")
            details = self.values(scenes)
        for key, value in details.items():
            plain = np.where(np.isfinite(array := np.asarray(value)), array, None).tolist()  # type: ignore[call-overload]
            by_class = array.shape == (len(self.classes),)
            details[key] = dict(zip(self.classes.names, plain, strict=True)) if by_class else plain
        return {name: details.pop(name) for name in (*self.names, "iou")}, details


def write_metrics(path: str | Path, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")
