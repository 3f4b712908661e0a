"""The metric slot: what a metric is given and what it returns, and the built-in ones in that form."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from stratformer.metrics._counting import CountingMetric, Masks
from stratformer.metrics.average_precision import InstanceAP
from stratformer.metrics.object_errors import object_errors
from stratformer.metrics.objects import InstancePrecisionRecall, ObjectF1
from stratformer.metrics.panoptic import PanopticQuality
from stratformer.metrics.semantic import SemanticConfusion

if TYPE_CHECKING:
    from stratformer.data.classes import ClassMap

Counts = dict[str, Any]


@dataclass(frozen=True)
class ScoredScene:
    """Truth and prediction for all N rows of a scene. Classes are indices, and -1 is none.

    Attributes:
        labels, instances: int64 [N], the truth. `instances` is None if objects are not scored.
        pred_labels, pred_scores, pred_instances: [N], the class, its probability, and disjoint objects.
        masks: bool CSR [P, N], which may overlap, with `mask_classes` and `mask_scores` [P].
        xyz: float64 [N, 3], as in the file.
        candidates: bool [N, K], the classes that a point with a partial label may be; its label is -1. Or None.
    """

    name: str
    labels: np.ndarray
    pred_labels: np.ndarray
    pred_scores: np.ndarray
    instances: Any = None
    pred_instances: Any = None
    masks: Masks = None
    mask_classes: Any = None
    mask_scores: Any = None
    xyz: Any = None
    candidates: Any = None


class SceneMetric(Protocol):
    """A metric. Its constructor takes `classes`, the class map, and the settings of its YAML.

    Attributes:
        names: its scores. They are the higher the better, unless it also has `higher_is_better = False`.
    """

    names: tuple[str, ...]

    def count(self, scene: ScoredScene) -> Counts:
        """What to keep of a scene. Scenes are joined with `+`, so numbers and arrays add up and lists grow."""

    def scores(self, totals: Counts) -> Mapping[str, Any]:
        """A number for each of `names`, or NaN. Other entries are details; a vector holds one value per class."""


class _BuiltIn:
    """A torchmetric whose states are the counts."""

    names: tuple[str, ...] = ()
    details: tuple[str, ...] = ()
    metric: CountingMetric

    def inputs(self, scene: ScoredScene) -> tuple[Any, ...]:
        return scene.masks, scene.mask_classes, scene.mask_scores, scene.labels, scene.instances

    def count(self, scene: ScoredScene) -> Counts:
        return self.metric.counts_of(*self.inputs(scene))

    def scores(self, totals: Counts) -> dict[str, Any]:
        values = self.metric.compute_from(totals)
        return {name: values[name].numpy() for name in (*self.names, *self.details)}


class Semantic(_BuiltIn):
    names, details = ("miou", "macc", "oa"), ("iou", "acc", "confusion")

    def __init__(self, classes: ClassMap) -> None:
        self.metric = SemanticConfusion(len(classes))

    def inputs(self, scene: ScoredScene) -> tuple[Any, ...]:
        return scene.pred_labels, scene.labels, scene.candidates


class AveragePrecision(_BuiltIn):
    names, details = ("ap", "ap50", "ap25"), ("class_ap", "class_ap50")

    def __init__(self, classes: ClassMap, min_points: int) -> None:
        self.metric = InstanceAP(len(classes), min_points)


class PrecisionRecall(_BuiltIn):
    details = ("mprec", "mrec")

    def __init__(self, classes: ClassMap) -> None:
        self.metric = InstancePrecisionRecall(len(classes))


class Panoptic(_BuiltIn):
    names, details = ("pq",), ("sq", "rq", "class_pq")

    def __init__(self, classes: ClassMap) -> None:
        self.things = classes.things
        self.metric = PanopticQuality(len(classes), classes.things, absent_as_zero=False)

    def inputs(self, scene: ScoredScene) -> tuple[Any, ...]:
        predicted = self._without_strays(scene.pred_labels, scene.pred_instances)
        return predicted, scene.pred_instances, self._without_strays(scene.labels, scene.instances), scene.instances

    def _without_strays(self, labels: np.ndarray, instances: np.ndarray) -> np.ndarray:
        """A thing's points outside all instances are no segment, rather than one scattered over the scene."""
        return np.where(np.isin(labels, self.things) & (instances < 0), -1, labels)


class Objects(_BuiltIn):
    names = ("object_f1",)

    def __init__(self, classes: ClassMap) -> None:
        self.metric = ObjectF1()

    def inputs(self, scene: ScoredScene) -> tuple[Any, ...]:
        return scene.pred_instances, scene.labels, scene.instances


class ObjectErrors:
    """The number of objects of each class with each kind of error."""

    names = ()

    def __init__(self, classes: ClassMap) -> None:
        self.num_classes = len(classes)

    def count(self, scene: ScoredScene) -> Counts:
        errors = object_errors(scene.pred_labels, scene.pred_instances, scene.labels, scene.instances)
        return {
            kind: np.bincount(objects.classes[chosen], minlength=self.num_classes)
            for kind, (objects, chosen) in errors.items()
        }

    def scores(self, totals: Counts) -> Counts:
        return totals
