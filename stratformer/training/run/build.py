"""From config sections to objects: the model with its inference settings, the loss, and Lightning's plug-ins."""

import inspect
from typing import Any

import hydra.utils
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import nn

from stratformer.checkpoint.format import Checkpoint
from stratformer.checkpoint.settings import EvaluationSettings, InstanceSettings, Tiling
from stratformer.data.setup import DataSetup
from stratformer.errors import InputError
from stratformer.losses.building import build_loss
from stratformer.models.building import build_model
from stratformer.settings import require
from stratformer.slots import Slot, own_classes
from stratformer.training.settings import Config


def build_checkpoint(config: Config, data: DataSetup | None = None) -> Checkpoint:
    """Return a freshly initialised model with its preprocessing, classes and settings. No folder is touched."""
    data = data or DataSetup(config["data"])
    preprocessing, classes = data.preprocessing, data.classes
    model = build_model(
        config["model"], preprocessing.in_channels, len(classes), classes.things, preprocessing.voxel_size
    )
    instances, evaluation = dict(config.get("instances") or {}), dict(config["evaluation"])
    InstanceSettings(**instances)  # a mistake must show now, not at the first validation
    EvaluationSettings(**evaluation)
    tiling = Tiling(**config["tiling"])
    return Checkpoint(model, preprocessing, classes, tiling, data.config["dataset"], None, instances, evaluation)


def build_criterion(config: Config, checkpoint: Checkpoint) -> nn.Module:
    require(
        not checkpoint.is_panoptic or checkpoint.preprocessing.instance_field is not None,
        "A panoptic model trains on instance ids. Name their field with data.instance_field.",
    )
    instance_loss = (config.get("instance_loss") or {}) if checkpoint.is_panoptic else None
    return build_loss(config["loss"], instance_loss, checkpoint.classes.names)


def build_plugin(section: Config, key: str, **defaults: Any) -> Any:
    """Build a callback, logger or profiler, with the objects that it nests and those `defaults` that it takes."""
    slot = Slot(key)
    accepted = inspect.signature(slot.locate(section)).parameters
    try:
        nested = {
            name: hydra.utils.instantiate(value, _convert_="all")
            for name, value in section.items()
            if own_classes(value)
        }
        return slot.build({name: defaults[name] for name in defaults if name in accepted} | {**section, **nested})
    except (hydra.errors.InstantiationException, MisconfigurationException, ImportError, TypeError) as error:
        raise InputError(f"{key} cannot be built: {error}") from error
