"""What is kept of a bad scene to show it in 3D."""

import numpy as np

from stratformer.data.classes import ClassMap
from stratformer.metrics.object_errors import KINDS, object_errors
from stratformer.metrics.slot import ScoredScene
from stratformer.structures.cloud import PointCloud

_MOST_POINTS = 100_000


def sample_scene(scene: ScoredScene, classes: ClassMap) -> PointCloud:
    """Random rows, with the viewer's fields. `object_error` is 0, or 1 + the position of the error in `KINDS`."""
    fields = {
        "label": classes.decode(scene.labels),
        "pred_label": classes.decode(scene.pred_labels),
        "pred_score": scene.pred_scores,
    }
    if scene.instances is not None and scene.pred_instances is not None:
        errors = object_errors(scene.pred_labels, scene.pred_instances, scene.labels, scene.instances)
        marks = np.zeros(len(scene.labels), np.uint16)
        for mark, kind in enumerate(KINDS, start=1):
            objects, chosen = errors[kind]
            marks[np.append(chosen, False)[objects.of_point]] = mark
        fields |= {"instance": scene.instances, "pred_instance": scene.pred_instances, "object_error": marks}
    rows = np.random.default_rng(0).choice(len(scene.xyz), min(len(scene.xyz), _MOST_POINTS), replace=False)
    return PointCloud(scene.xyz[rows], {name: values[rows] for name, values in fields.items()})
