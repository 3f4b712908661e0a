"""The metric slot: what a metric is given and what it returns, and the built-in ones in that form."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, Protocol

import numpy as np
import torch

from stratformer.metrics._counting import CountingMetric, Masks
from stratformer.metrics.average_precision import InstanceAP
from stratformer.metrics.object_errors import object_errors
from stratformer.metrics.objects import InstancePrecisionRecall, ObjectF1
from stratformer.metrics.panoptic import PanopticQuality
from stratformer.metrics.semantic import SemanticConfusion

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


def built_in_metrics(size: int, things: tuple[int, ...], with_instances: bool, min_points: int) -> list[SceneMetric]:
    """For `size` classes. AP leaves out the instances below `min_points`."""
    labels = attrgetter("pred_labels", "labels", "candidates")
    masks = attrgetter("masks", "mask_classes", "mask_scores", "labels", "instances")
    semantic = _Adapted(SemanticConfusion(size), labels, ("miou", "macc", "oa"), ("iou", "acc", "confusion"))
    if not with_instances:
        return [semantic]
    panoptic = PanopticQuality(size, things, absent_as_zero=False)
    return [
        semantic,
        _Adapted(InstanceAP(size, min_points), masks, ("ap", "ap50", "ap25"), ("class_ap", "class_ap50")),
        _Adapted(InstancePrecisionRecall(size), masks, (), ("mprec", "mrec")),
        _Adapted(panoptic, partial(_without_strays, things), ("pq",), ("sq", "rq", "class_pq")),
        _Adapted(ObjectF1(), attrgetter("pred_instances", "labels", "instances"), ("object_f1",)),
        _ObjectErrors(size),
    ]


@dataclass
class _Adapted:
    """A torchmetric whose states are the counts. `inputs` gives the arguments of its `update`."""

    metric: CountingMetric
    inputs: Callable[[ScoredScene], Any]
    names: tuple[str, ...]
    details: tuple[str, ...] = ()

    def count(self, scene: ScoredScene) -> Counts:
        self.metric.reset()
        self.metric.update(*self.inputs(scene))
        states = self.metric.metric_state.items()
        return {name: list(state) if isinstance(state, list) else state.numpy().copy() for name, state in states}

    def scores(self, totals: Counts) -> dict[str, Any]:
        for name, total in totals.items():
            setattr(self.metric, name, list(total) if isinstance(total, list) else torch.tensor(total))
        values = type(self.metric).compute(self.metric)  # The instance's own `compute` caches, and pools over ranks.
        return {name: values[name].numpy() for name in (*self.names, *self.details)}


def _without_strays(things: tuple[int, ...], scene: ScoredScene) -> Iterator[np.ndarray]:
    """A thing's points outside all instances are no segment, rather than one scattered over the scene."""
    for labels, instances in ((scene.pred_labels, scene.pred_instances), (scene.labels, scene.instances)):
        yield from (np.where(np.isin(labels, things) & (instances < 0), -1, labels), instances)


@dataclass
class _ObjectErrors:
    """The number of objects of each class with each kind of error."""

    size: int
    names: tuple[str, ...] = ()

    def count(self, scene: ScoredScene) -> Counts:
        errors = object_errors(scene.pred_labels, scene.pred_instances, scene.labels, scene.instances)
        return {kind: np.bincount(some.classes[wrong], minlength=self.size) for kind, (some, wrong) in errors.items()}

    def scores(self, totals: Counts) -> Counts:
        return totals
