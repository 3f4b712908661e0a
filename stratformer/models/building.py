"""From a config's `model` section to a model."""

from collections.abc import Mapping, Sequence
from typing import Any

from stratformer.models.panoptic import PanopticSegmenter
from stratformer.models.semantic import SemanticSegmenter
from stratformer.settings import require
from stratformer.slots import Slot

KINDS = {"semantic": SemanticSegmenter, "panoptic": PanopticSegmenter}
_MODELS = Slot("model", {kind: f"{model.__module__}:{model.__name__}" for kind, model in KINDS.items()})


def build_model(
    section: Mapping[str, Any], in_channels: int, num_classes: int, things: Sequence[int], voxel_size: float
) -> SemanticSegmenter:
    """A freshly initialised model for data with these sizes."""
    target = _MODELS.locate(section)
    require(
        target in KINDS.values(),
        f"A model is a SemanticSegmenter or a PanopticSegmenter, not a {target.__name__}. "
        "A network of your own goes in as model.backbone._target_.",
    )
    require(
        num_classes > 1 or target is PanopticSegmenter,
        "A semantic model with one class has nothing to learn. In data.classes, add a class for all other points.",
    )
    description = dict(section)
    freeze = description.pop("freeze", None)
    require(freeze in (None, "backbone"), f"model.freeze must be backbone or null, not {freeze!r}.")
    objects = {"thing_classes": list(things), "voxel_size": voxel_size} if target is PanopticSegmenter else {}
    model: SemanticSegmenter = _MODELS.build(description, in_channels=in_channels, num_classes=num_classes, **objects)
    if freeze:
        model.freeze_backbone()
    return model
