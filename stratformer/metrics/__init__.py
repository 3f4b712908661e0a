"""Segmentation scores as torchmetrics.

Each `update` takes one scene, as tensors or arrays; classes are 0..K-1, -1 is void and instance -1 is none.
Counts are pooled over scenes and ranks before any division. `merge_state` joins metrics that were filled apart.
"""

from stratformer.metrics.average_precision import InstanceAP
from stratformer.metrics.objects import InstancePrecisionRecall, ObjectF1
from stratformer.metrics.panoptic import PanopticQuality
from stratformer.metrics.semantic import SemanticConfusion
from stratformer.metrics.slot import SceneMetric, ScoredScene

__all__ = [
    "InstanceAP",
    "InstancePrecisionRecall",
    "ObjectF1",
    "PanopticQuality",
    "SceneMetric",
    "ScoredScene",
    "SemanticConfusion",
]
