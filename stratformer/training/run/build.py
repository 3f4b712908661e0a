"""From config sections to objects: the model with its inference settings, and the loss."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import hydra.utils
from torch import nn

from stratformer._settings import reject_unknown
from stratformer.checkpoint.format import Checkpoint
from stratformer.checkpoint.settings import EvaluationSettings, InstanceSettings, Tiling
from stratformer.data.classes import ClassMap
from stratformer.data.setup import DataSetup
from stratformer.errors import InputError
from stratformer.models.panoptic import PanopticSegmenter
from stratformer.training.settings import Config, expect


def instantiate(section: Config, key: str, *positional: Any, **given: Any) -> Any:
    """Call the `_target_` of the config section `key` with the section's other entries and the arguments given.

    Unlike in Hydra's own `instantiate`, arguments pass as they are (nested `_target_`s stay plain dicts, which a
    checkpoint can store), and an `InputError` comes out unwrapped.
    """
    target = locate(section, key)
    arguments = {name: value for name, value in section.items() if name != "_target_"}
    check_arguments(target, arguments, key)
    for name, parameter in inspect.signature(target).parameters.items():
        if name in arguments and parameter.annotation in (float, "float"):
            expect(isinstance(arguments[name], int | float), f"{key}.{name}", arguments[name], "a number")
    return target(*positional, **{**arguments, **given})


def locate(section: Config, key: str) -> Any:
    if not isinstance(section, Mapping) or not isinstance(section.get("_target_"), str):
        raise InputError(f"{key} needs a _target_ that names a class, such as {key}._target_=my_module.MyClass.")
    try:
        return hydra.utils.instantiate({"_target_": section["_target_"], "_partial_": True}).func
    except hydra.errors.InstantiationException as error:
        raise InputError(f"{key}._target_={section['_target_']} cannot be imported: {error.__cause__}") from error


def check_arguments(target: Any, arguments: Collection[str], key: str) -> None:
    parameters = inspect.signature(target).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        reject_unknown(arguments, parameters, f"{key}.")


def build_checkpoint(config: Config, data: DataSetup | None = None) -> Checkpoint:
    """Return a freshly initialised model with its preprocessing, classes and settings. No folder is touched."""
    data = data or DataSetup(config["data"])
    model = build_model(config["model"], data.preprocessing.in_channels, len(data.classes), data.classes.things)
    instances = dict(config.get("instances") or {})
    for key, schema, section in (
        ("instances", InstanceSettings, instances),
        ("evaluation", EvaluationSettings, config["evaluation"]),
    ):
        instantiate_settings(schema, section, key)  # a mistake must show now, not at the first validation
    return Checkpoint(
        model,
        data.preprocessing,
        data.classes,
        instantiate_settings(Tiling, config["tiling"], "tiling"),
        dataset=data.config["dataset"],
        instances=instances,
        evaluation=dict(config["evaluation"]),
    )


def instantiate_settings(schema: Any, section: Config, key: str) -> Any:
    check_arguments(schema, section, key)
    return schema(**section)


def build_model(section: Config, in_channels: int, num_classes: int, things: Sequence[int]) -> Any:
    panoptic = locate(section, "model") is PanopticSegmenter
    extra = {"thing_classes": list(things)} if panoptic else {}
    return instantiate(section, "model", in_channels=in_channels, num_classes=num_classes, **extra)


def build_criterion(config: Config, checkpoint: Checkpoint) -> nn.Module:
    """Return the semantic loss, inside the instance loss for a panoptic model."""
    section = dict(config["loss"])
    if section.get("class_weights") is not None:
        section["class_weights"] = _class_weights(section["class_weights"], checkpoint.classes)
    criterion: nn.Module = instantiate(section, "loss")
    if checkpoint.is_panoptic:
        if checkpoint.preprocessing.instance_field is None:
            raise InputError("A panoptic model trains on instance ids. Name their field with data.instance_field.")
        criterion = instantiate(config.get("instance_loss") or {}, "instance_loss", semantic=criterion)
    return criterion


def _class_weights(weights: Any, classes: ClassMap) -> list[float]:
    if isinstance(weights, Mapping):
        by_name = {str(name): weight for name, weight in weights.items()}
        reject_unknown(by_name, classes.names, "loss.class_weights.")
        weights = [by_name.get(name, 1.0) for name in classes.names]
    valid = isinstance(weights, list) and len(weights) == len(classes)
    valid = valid and all(isinstance(weight, int | float) for weight in weights)
    expect(valid, "loss.class_weights", weights, f"one number for each of {', '.join(classes.names)}")
    return list(weights)
