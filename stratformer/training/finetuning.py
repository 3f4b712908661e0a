"""Start from another checkpoint's weights, and say which of them were kept."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stratformer.data.classes import ClassMap
from stratformer.data.preprocessing import Preprocessing
from stratformer.errors import InputError
from stratformer.inference.checkpoint import Checkpoint, read_checkpoint_file

log = logging.getLogger(__name__)

_MOST_NAMED = 6


def load_pretrained(target: Checkpoint, path: str) -> None:
    """Copy the weights of the checkpoint at `path` into `target.model`.

    The rows of classes with the same name are kept, in whatever order they stand. Weights that read other input
    features, and heads that the source lacks, stay new. A backbone that does not fit is an error.
    """
    source = read_checkpoint_file(path)["stratformer"]
    theirs, ours = source["weights"], target.model.state_dict()
    class_rows = _class_rows(target, ClassMap.from_dict(source["classes"]))
    same_input = Preprocessing.from_dict(source["preprocessing"]).features == target.preprocessing.features
    new = [] if same_input else _depending_on(target, in_channels=target.preprocessing.in_channels + 1)
    reasons = ["the input features differ"] if new else []
    # Kernel points are lengths. All else in the backbone is relative to the voxel.
    scale = target.preprocessing.voxel_size / source["preprocessing"]["voxel_size"]
    partly = []
    for name, tensor in ours.items():
        if name in new:
            continue
        if name in class_rows and name in theirs and theirs[name].shape[1:] == tensor.shape[1:]:
            pairs = _shared_rows(*class_rows[name], len(tensor), len(theirs[name]))
            for row, their_row in pairs:
                tensor[row] = theirs[name][their_row]
            if len(pairs) < len(tensor):
                (partly if pairs else new).append(name)
        elif name in theirs and theirs[name].shape == tensor.shape:
            tensor.copy_(theirs[name] * scale if name.endswith(".kernel_points") else theirs[name])
        elif name.startswith("backbone."):
            raise _misfit(path, name, theirs.get(name), tensor, _differing_arguments(source, target))
        else:
            new.append(name)
    _report(path, target, source, new, partly, reasons)


def _class_rows(target: Checkpoint, source: ClassMap) -> dict[str, tuple[Sequence[str], Sequence[str]]]:
    """Return, for each tensor with one row per class, the names of its rows in the target and in the source."""
    classes, extra = target.classes, len(target.classes)
    rows = dict.fromkeys(_depending_on(target, num_classes=extra + 1), (classes.names, source.names))
    if target.is_panoptic:
        things = tuple([each.names[index] for index in each.things] for each in (classes, source))
        for name in _depending_on(target, num_classes=extra + 1, thing_classes=[*classes.things, extra]):
            rows.setdefault(name, things)  # type: ignore[arg-type]
    return rows  # type: ignore[return-value]


def _shared_rows(ours: Sequence[str], theirs: Sequence[str], size: int, their_size: int) -> list[tuple[int, int]]:
    """Pair the rows of equal names, and the rows after the classes, such as "no object"."""
    named = [(row, theirs.index(name)) for row, name in enumerate(ours) if name in theirs]
    return named + list(zip(range(len(ours), size), range(len(theirs), their_size), strict=False))


def _depending_on(target: Checkpoint, **changed: Any) -> list[str]:
    """Return the tensors whose shape follows the `changed` model arguments. Asking the model spares a list of names."""
    with torch.random.fork_rng(devices=[]):
        probe = type(target.model)(**{**target.model.arguments, **changed}).state_dict()
    return [name for name, tensor in target.model.state_dict().items() if probe[name].shape != tensor.shape]


def _differing_arguments(source: dict[str, Any], target: Checkpoint) -> list[str]:
    """Return the overrides that would give the target the source's backbone."""
    ours = target.model.arguments["backbone"]
    return [
        f"model.backbone.{key}={'null' if value is None else str(value).replace(' ', '')}"
        for key, value in source["model"]["arguments"]["backbone"].items()
        if key not in ("drop_path", "activation_checkpointing") and not _equal(value, ours.get(key))
    ]


def _equal(theirs: Any, ours: Any) -> bool:
    if isinstance(theirs, float) and isinstance(ours, float):
        return math.isclose(theirs, ours)
    return bool(theirs == (list(ours) if isinstance(ours, tuple) else ours))


def _misfit(path: str, name: str, theirs: Tensor | None, ours: Tensor, overrides: list[str]) -> InputError:
    found = "missing" if theirs is None else f"of shape {list(theirs.shape)}"
    return InputError(
        f"The backbone of {path} does not fit: {name} is {found} there, and of shape {list(ours.shape)} here. "
        f"It was built with {' '.join(overrides)}"
    )


def _report(
    path: str, target: Checkpoint, source: dict[str, Any], new: list[str], partly: list[str], reasons: list[str]
) -> None:
    ours = target.model.state_dict()
    log.info("Fine-tuning from %s: kept %d of %d tensors whole.", path, len(ours) - len(new) - len(partly), len(ours))
    known = ClassMap.from_dict(source["classes"]).names
    kept, added = ([name for name in target.classes.names if (name in known) == wanted] for wanted in (True, False))
    if partly:
        log.info("  kept the rows of %s in: %s", ", ".join(kept) or "'no object'", _abridged(partly))
    if added:
        log.info("  new classes: %s", ", ".join(added))
    if new:
        log.info("  newly initialised%s: %s", "".join(f" ({reason})" for reason in reasons), _abridged(new))
    if unused := [name for name in source["weights"] if name not in ours]:
        log.info("  not used: %s", _abridged(unused))
    if overrides := _differing_arguments(source, target):
        log.info("  the source's backbone differed in: %s", " ".join(overrides))


def _abridged(names: list[str]) -> str:
    if len(names) <= _MOST_NAMED:
        return ", ".join(names)
    parts = [name.split(".")[0] for name in names]
    return ", ".join(f"{parts.count(part)} tensors of {part}" for part in dict.fromkeys(parts))
