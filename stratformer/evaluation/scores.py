"""Scores of scenes, pooled over a split, and the metrics.json that records them."""

from __future__ import annotations

import json
import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torchmetrics import Metric

from stratformer._files import write_text
from stratformer.data.classes import ClassMap
from stratformer.errors import InputError
from stratformer.evaluation.tables import format_table, percent
from stratformer.inference.tiles.voting import Segmentation
from stratformer.metrics import InstanceAP, InstancePrecisionRecall, ObjectF1, PanopticQuality, SemanticConfusion
from stratformer.viz.report import SCORE_HEADINGS

FORMAT_VERSION = 1
_OTHER_SCORES = ("sq", "rq", "mprec", "mrec")
_CLASS_HEADINGS = {"iou": "IoU", "acc": "Acc", "class_ap": "AP", "class_ap50": "AP50", "class_pq": "PQ"}


@dataclass
class Evaluation:
    """The counts of some scenes. Add all scenes first; pooled scores are computed once.

    Attributes:
        with_instances: whether instance and panoptic scores are included.
        scenes: each scene's metrics, by name.
    """

    classes: ClassMap
    with_instances: bool = False
    protocol: str = "single"
    min_instance_points: int = 100
    scenes: dict[str, list[Metric]] = field(default_factory=dict)

    def add_scene(
        self, name: str, result: Segmentation, labels: np.ndarray | None, instances: np.ndarray | None = None
    ) -> None:
        """Count a scene against its truth, int64 [N] each. Without truth, its scores are undefined."""
        metrics = self._metrics(pooled=False)
        if labels is not None:
            metrics[0].update(result.labels, labels)
        if labels is not None and self.with_instances:
            _, average_precision, precision_recall, quality, objects = metrics
            for ranked in (average_precision, precision_recall):
                ranked.update(result.masks, result.mask_classes, result.mask_scores, labels, instances)
            # A thing's point outside all instances is left unanswered, rather than joined into one scattered segment.
            stray = np.isin(result.labels, self.classes.things) & np.less(result.instances, 0)  # type: ignore[arg-type]
            quality.update(np.where(stray, -1, result.labels), result.instances, labels, instances)
            objects.update(result.instances, labels, instances)
        self._insert(name, metrics)

    @classmethod
    def pool(cls, parts: Iterable[Evaluation]) -> Evaluation:
        """One evaluation of the scenes of all parts, such as ranks or folds."""
        first, *others = parts
        pooled = cls(first.classes, first.with_instances, first.protocol, first.min_instance_points)
        for part in (first, *others):
            for what in ("classes", "with_instances", "protocol", "min_instance_points"):
                if getattr(part, what) != getattr(first, what):
                    raise InputError(f"These evaluations cannot be pooled: they differ in {what}.")
            for name, metrics in part.scenes.items():
                pooled._insert(name, metrics)
        return pooled

    @property
    def confusion(self) -> np.ndarray:
        """int64 [K, K]: points by true class (rows) and predicted class."""
        return self._pooled["confusion"].numpy()[:, :-1]

    def scores(self) -> dict[str, Any]:
        """The pooled scores: fractions, or None where undefined. `iou` is a dict by class name."""
        return self._main_scores(self._pooled)

    def to_dict(self, split: str | None, checkpoint: Any, note: str | None = None) -> dict[str, Any]:
        """The content of metrics.json. `checkpoint` is a path, a list of them if pooled, or None."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # What is worth a warning for a split is normal for one scene.
            scenes = {name: self._main_scores(_compute(self.scenes[name])) for name in sorted(self.scenes)}
        details = {
            "note": note,
            "min_instance_points": self.min_instance_points if self.with_instances else None,
            **{key: _fraction(self._pooled[key]) for key in _OTHER_SCORES if key in self._pooled},
            **{key: self._by_class(self._pooled[key]) for key in list(_CLASS_HEADINGS)[1:] if key in self._pooled},
            "confusion": self._pooled["confusion"].tolist(),
        }
        paths = list(map(str, checkpoint)) if isinstance(checkpoint, list) else checkpoint and str(checkpoint)
        header = {"format_version": FORMAT_VERSION, "split": split, "checkpoint": paths, "protocol": self.protocol}
        return {**header, **self.scores(), "scenes": scenes, "details": details}

    def write(self, path: str | Path, split: str | None, checkpoint: Any, note: str | None = None) -> dict[str, Any]:
        """Write metrics.json and return its content."""
        content = self.to_dict(split, checkpoint, note)
        write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")
        return content

    def table(self) -> str:
        """Scores by class and pooled, in percent."""
        confusion = self._pooled["confusion"]
        columns = {heading: self._pooled[key] for key, heading in _CLASS_HEADINGS.items() if key in self._pooled}
        rows = [
            [name, f"{int(confusion[index].sum()):,}", *(percent(_fraction(c[index])) for c in columns.values())]
            for index, name in enumerate(self.classes.names)
        ]
        pooled = "  ".join(
            f"{SCORE_HEADINGS[key]} {percent(value)}" for key, value in self.scores().items() if key != "iou"
        )
        lines = [format_table(["class", "points", *columns], rows), "", pooled]
        if unlabelled := int(confusion[:, -1].sum()):
            lines.append(f"{unlabelled:,} points have a true class but no prediction, and count as errors.")
        return "\n".join(lines)

    def _insert(self, name: str, metrics: list[Metric]) -> None:
        if name in self.scenes:
            raise InputError(f"The scene '{name}' would be counted twice. Scenes need different names to be pooled.")
        self.scenes[name] = metrics

    def _metrics(self, pooled: bool) -> list[Metric]:
        count = len(self.classes)
        local: dict[str, Any] = {"sync_on_compute": False}  # Ranks exchange whole scenes instead.
        semantic = SemanticConfusion(count, **local)
        if not self.with_instances:
            return [semantic]
        return [
            semantic,
            InstanceAP(count, self.min_instance_points, **local),
            InstancePrecisionRecall(count, **local),
            PanopticQuality(count, self.classes.things, absent_as_zero=pooled, **local),
            ObjectF1(**local),
        ]

    @cached_property
    def _pooled(self) -> dict[str, Tensor]:
        totals = self._metrics(pooled=True)
        for name in sorted(self.scenes):  # A fixed order gives the same sums however the scenes were shared out.
            for total, metric in zip(totals, self.scenes[name], strict=True):
                total.merge_state(metric)
        return _compute(totals)

    def _main_scores(self, values: dict[str, Tensor]) -> dict[str, Any]:
        any_truth = bool(values["confusion"].any())
        scores = {key: _fraction(values[key]) if any_truth else None for key in SCORE_HEADINGS if key in values}
        return {**scores, "iou": self._by_class(values["iou"])}

    def _by_class(self, values: Tensor) -> dict[str, float | None]:
        return dict(zip(self.classes.names, map(_fraction, values), strict=True))


def _compute(metrics: list[Metric]) -> dict[str, Tensor]:
    """All values by name. Where two metrics use one name, the earlier counts."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*called before the ``update``")  # Merging does not count as an update.
        return {key: value for metric in reversed(metrics) for key, value in metric.compute().items()}


def _fraction(value: Tensor) -> float | None:
    return None if math.isnan(value) else float(value)
