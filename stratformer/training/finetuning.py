"""Start from another checkpoint's weights, and say which of them were kept."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stratformer.checkpoint.format import Checkpoint, read_checkpoint_file
from stratformer.data.classes import ClassMap
from stratformer.data.preprocessing import Preprocessing
from stratformer.errors import InputError

log = logging.getLogger(__name__)

_RowNames = tuple[Sequence[str], Sequence[str]]  # in the target, in the source
_MOST_NAMED = 6


def load_pretrained(target: Checkpoint, path: str) -> None:
    """Copy the weights of the checkpoint at `path` into `target.model`.

    The rows of classes with the same name are kept, in whatever order they stand. Weights that read other input
    features, and heads that the source lacks, stay new. A backbone that does not fit is an error.
    """
    source = read_checkpoint_file(path)["stratformer"]
    classes, preprocessing = ClassMap.from_dict(source["classes"]), Preprocessing.from_dict(source["preprocessing"])
    ours, theirs = target.model.state_dict(), source["weights"]
    class_rows = _class_rows(target, classes)
    other_input = []
    if preprocessing.features != target.preprocessing.features:
        other_input = _depending_on(target, in_channels=target.preprocessing.in_channels + 1)
    # Kernel points are lengths. All else in the backbone is relative to the voxel.
    scale = target.preprocessing.voxel_size / preprocessing.voxel_size

    new: list[str] = []
    partly: list[str] = []
    for name in (name for name in ours if name not in other_input):
        tensor, given = ours[name], theirs.get(name)
        if given is not None and name in class_rows and given.shape[1:] == tensor.shape[1:]:
            if (copied := _copy_rows(tensor, given, *class_rows[name])) < len(tensor):
                (partly if copied else new).append(name)
        elif given is not None and given.shape == tensor.shape:
            tensor.copy_(given * scale if name.endswith(".kernel_points") else given)
        elif name.startswith("backbone."):
            raise _misfit(path, name, given, tensor, _differing_arguments(source, target))
        else:
            new.append(name)

    whole = len(ours) - len(other_input) - len(new) - len(partly)
    log.info("Fine-tuning from %s: kept %d of %d tensors whole.", path, whole, len(ours))
    findings = {
        "known classes": ", ".join(name for name in target.classes.names if name in classes.names and partly),
        "kept for the known classes only": _abridged(partly),
        "new classes": ", ".join(name for name in target.classes.names if name not in classes.names),
        "newly initialised": _abridged(new),
        "newly initialised, as the input features differ": _abridged(other_input),
        "not used": _abridged([name for name in theirs if name not in ours]),
        "the source had": _differing_arguments(source, target),
    }
    for finding, names in findings.items():
        if names:
            log.info("  %s: %s", finding, names)


def _class_rows(target: Checkpoint, source: ClassMap) -> dict[str, _RowNames]:
    """Return the names of the rows of each tensor that has one per class, or one per thing class."""
    classes, count = target.classes, len(target.classes)
    rows: dict[str, _RowNames] = {}
    if target.is_panoptic:
        ours, theirs = ([each.names[index] for index in each.things] for each in (classes, source))
        one_more_thing = _depending_on(target, num_classes=count + 1, thing_classes=[*classes.things, count])
        rows = dict.fromkeys(one_more_thing, (ours, theirs))
    return rows | dict.fromkeys(_depending_on(target, num_classes=count + 1), (classes.names, source.names))


def _copy_rows(tensor: Tensor, given: Tensor, ours: Sequence[str], theirs: Sequence[str]) -> int:
    """Copy the rows of equal names and those after the classes, such as "no object". Return how many they are."""
    pairs = [(row, theirs.index(name)) for row, name in enumerate(ours) if name in theirs]
    pairs += zip(range(len(ours), len(tensor)), range(len(theirs), len(given)), strict=False)
    for row, given_row in pairs:
        tensor[row] = given[given_row]
    return len(pairs)


def _depending_on(target: Checkpoint, **changed: Any) -> list[str]:
    """Return the tensors whose shape follows the `changed` model arguments. Asking the model spares a list of names."""
    with torch.random.fork_rng(devices=[]):
        probe = type(target.model)(**{**target.model.arguments, **changed}).state_dict()
    return [name for name, tensor in target.model.state_dict().items() if probe[name].shape != tensor.shape]


def _differing_arguments(source: dict[str, Any], target: Checkpoint) -> str:
    """Return the overrides that would give the target the source's backbone."""
    ours = target.model.arguments["backbone"]
    return " ".join(
        f"model.backbone.{key}={'null' if value is None else str(value).replace(' ', '')}"
        for key, value in source["model"]["arguments"]["backbone"].items()
        if key not in ("voxel_size", "drop_path", "activation_checkpointing") and value != ours.get(key)
    )


def _misfit(path: str, name: str, theirs: Tensor | None, ours: Tensor, overrides: str) -> InputError:
    found = "missing" if theirs is None else f"of shape {list(theirs.shape)}"
    return InputError(
        f"The backbone of {path} does not fit: {name} is {found} there, and of shape {list(ours.shape)} here. "
        f"It was built with {overrides}"
    )


def _abridged(names: list[str]) -> str:
    if len(names) <= _MOST_NAMED:
        return ", ".join(names)
    parts = Counter(name.split(".")[0] for name in names)
    return ", ".join(f"{count} tensors of {part}" for part, count in parts.items())
