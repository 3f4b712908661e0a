"""Changes to a checkpoint's stored settings, for one evaluation."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from typing import Any

from stratformer.checkpoint.format import Checkpoint
from stratformer.checkpoint.settings import EvaluationSettings, InstanceSettings
from stratformer.data.classes import ClassMap
from stratformer.errors import InputError
from stratformer.models.panoptic import PanopticSegmenter


def with_overrides(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Checkpoint:
    """Apply the settings of configs/evaluate.yaml. The model is shared with the result, and may be changed."""
    data = config["data"]
    truth_fields = _given({key: data[key] for key in ("label_field", "instance_field")})
    if truth_fields.get("instance_field") is False:
        truth_fields["instance_field"] = None
    dataset = dict(data["dataset"])
    if dataset.get("kind", checkpoint.dataset.get("kind")) == checkpoint.dataset.get("kind"):
        dataset = {**checkpoint.dataset, **dataset}
    if isinstance(checkpoint.model, PanopticSegmenter):
        if config["num_queries"] is not None:
            checkpoint.model.num_queries = config["num_queries"]
    elif config["num_queries"] is not None or config["instances"]:
        raise InputError("num_queries and instances apply to panoptic models, but this checkpoint's is semantic.")
    return replace(
        checkpoint,
        dataset=dataset,
        preprocessing=replace(checkpoint.preprocessing, **truth_fields),
        classes=_recoded(checkpoint.classes, _given({key: data[key] for key in ("classes", "ignore")})),
        tiling=_changed(checkpoint.tiling, _given(config["tiling"]), "tiling"),
        instances=asdict(_changed(InstanceSettings(**checkpoint.instances), config["instances"], "instances")),
        evaluation=asdict(
            _changed(EvaluationSettings(**checkpoint.evaluation), _given(config["evaluation"]), "evaluation")
        ),
    )


def _given(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}


def _changed(settings: Any, changes: Mapping[str, Any], group: str) -> Any:
    known = [setting.name for setting in fields(settings)]
    for key in changes:
        if key not in known:
            raise InputError(f"There is no setting '{group}.{key}'. The choices are {', '.join(known)}.")
    return replace(settings, **changes)


def _recoded(classes: ClassMap, changes: Mapping[str, Any]) -> ClassMap:
    recoded = ClassMap.from_dict({**classes.to_dict(), **changes})
    if recoded.names != classes.names:
        raise InputError(f"data.classes must list the model's classes in their order: {', '.join(classes.names)}.")
    return replace(recoded, things=classes.things)
