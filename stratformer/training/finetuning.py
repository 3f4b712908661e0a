"""Start from another checkpoint's weights, and say which of them were kept."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stratformer.checkpoint.format import Checkpoint, checkpoint_hash, naming, read_checkpoint_file
from stratformer.checkpoint.shipped import locate_checkpoint
from stratformer.data.classes import ClassMap
from stratformer.data.preprocessing import Preprocessing
from stratformer.errors import InputError
from stratformer.settings import require
from stratformer.slots import KIND, TARGET, own_classes, require_consent

log = logging.getLogger(__name__)

_MOST_NAMED = 6
# Of the classes that a class is split into, the later ones start this much less likely, as a logit. The first then
# wins where the old class did, and an object's score is not divided among them.
_LATER_HEIR = 3.0


class _Rows(NamedTuple):
    """Of a layer with a row per class: the source's rows for each of ours, and how many classes the source has."""

    origins: list[list[int]]
    source_classes: int


def load_pretrained(target: Checkpoint, path: str, allow_import: bool = False) -> bool:
    """Copy the weights of the checkpoint at `path` into `target.model`, and make it the target's parent.

    A class keeps the rows of the class of its name, or of those that it comes `from`. Weights that read other input
    features, and heads or optional parts that the source lacks, stay new. A backbone that does not fit is an error.

    Returns:
        Whether nothing is new, so that the starting weights are worth validating.
    """
    content = read_checkpoint_file(path)
    source, settings = content["stratformer"], target.preprocessing.to_dict()
    with naming(path):
        consented = own_classes([target.model.arguments, settings, target.dataset])  # the run's config names these
        needed = own_classes([source["model"], source["preprocessing"]])
        require_consent([{TARGET: name} for name in needed if name not in consented], allow_import)
        classes, preprocessing = ClassMap.from_dict(source["classes"]), Preprocessing.from_dict(source["preprocessing"])
        class_rows = _class_rows(target, classes)
    # A strip has a hash of its own, by which the run's check of its val scans cannot know it.
    strip, held_out = (dataset.get("val_strip") or 0 for dataset in (target.dataset, source["dataset"]))
    require(
        strip <= held_out or set(target.trained_on).isdisjoint(source["trained_on"]),
        f"{path} or one of its ancestors was trained on points that data.dataset.val_strip={strip} would validate "
        "on, so their score is no held-out one. Validate on other scans.",
    )
    ours, theirs = target.model.state_dict(), source["weights"]
    changed = _changed_data(content, preprocessing, target)
    features = next((text for text in changed if text.startswith("data.features=")), None)
    other_input = _reading_the_input(target) if features else []
    backbone, optional = source["model"]["arguments"]["backbone"], getattr(target.model.backbone, "optional_parts", {})
    absent = [setting for setting in optional if backbone.get(setting) is None]
    built_with = _backbone_overrides(path, backbone, target, absent)
    added = tuple(f"backbone.{part}." for setting in absent for part in optional[setting])
    require(
        not (target.model.is_frozen and any(name.startswith(added) for name in ours)),
        f"A frozen backbone cannot have parts that {path} lacks. Drop model.freeze, or set {built_with}",
    )
    require(
        not (other_input and target.model.is_frozen),
        f"A frozen backbone needs the features that {path} was trained on. Set '{features}'",
    )
    decoders = [each.get("decoder", {}) for each in (source["model"]["arguments"], target.model.arguments)]

    new: list[str] = []
    partly: list[str] = []
    for name in (name for name in ours if name not in other_input):
        tensor, given = ours[name], theirs.get(name)
        if given is not None and name in class_rows and given.shape[1:] == tensor.shape[1:]:
            if (copied := _copy_rows(tensor, given, class_rows[name])) < len(tensor):
                (partly if copied else new).append(name)
        elif given is not None and given.shape == tensor.shape:
            tensor.copy_(given)
        elif name.startswith("backbone.") and not name.startswith(added):
            found = "missing" if given is None else f"of shape {list(given.shape)}"
            raise InputError(
                f"The backbone of {path} does not fit: {name} is {found} there, and of shape {list(tensor.shape)} "
                f"here. It was built with {built_with}"
            )
        else:
            new.append(name)
    if hasattr(target.model.backbone, "rescale"):
        target.model.backbone.rescale(target.preprocessing.voxel_size / preprocessing.voxel_size)
    target.trained_on = sorted({*target.trained_on, *source["trained_on"]})
    target.lineage = [{"name": locate_checkpoint(path).name, "sha256": checkpoint_hash(path)}, *source["lineage"]]
    if licence := source["run"].get("licence"):  # It binds what is made from the weights, too.
        target.run["licence"] = licence

    whole = len(ours) - len(other_input) - len(new) - len(partly)
    log.info("Fine-tuning from %s: kept %d of %d tensors whole.", path, whole, len(ours))
    known = dict(zip(target.classes.names, _origins(target.classes, classes), strict=True))
    findings = {
        "known classes": ", ".join(name for name, origins in known.items() if origins and partly),
        "kept for the known classes only": _abridged(partly),
        "new classes": ", ".join(name for name, origins in known.items() if not origins),
        "newly initialised": _abridged(new),
        "newly initialised, as the input features differ": _abridged(other_input),
        "not used": _abridged([name for name in theirs if name not in ours]),
        "the source had": built_with,
        "its decoder had": all(decoders) and " ".join(_differences("model.decoder", *decoders)),
    }
    for finding, names in findings.items():
        if names:
            log.info("  %s: %s", finding, names)
    if changed:
        log.warning("These data settings differ from the starting model's, which had %s", " ".join(changed))
    return whole == len(ours)


def _origins(ours: ClassMap, theirs: ClassMap) -> list[list[str]]:
    """For each of our classes, the names of the source's classes that it comes from."""
    found = []
    for name, origins in zip(ours.names, ours.origins, strict=True):
        missing = [origin for origin in origins if origin not in theirs.names]
        require(
            not missing or missing == [name] == list(origins),
            f"the class '{name}' comes from {', '.join(missing)}, but its classes are {', '.join(theirs.names)}.",
        )
        found.append([] if missing else list(origins))
    return found


def _class_rows(target: Checkpoint, source: ClassMap) -> dict[str, _Rows]:
    """By name, the tensors that have a row per class, or per thing class."""
    model, origins = target.model, _origins(target.classes, source)

    def rows(ours: Sequence[int], theirs: Sequence[int]) -> _Rows:
        names = [source.names[index] for index in theirs]
        return _Rows([[names.index(name) for name in origins[index] if name in names] for index in ours], len(names))

    last = [name for name, module in model.head.named_modules(prefix="head") if isinstance(module, nn.Linear)][-1]
    layers = {last: rows(range(len(origins)), range(len(source)))}
    if target.is_panoptic:
        layers["decoder.heads.classes"] = rows(target.classes.things, source.things)
    return {f"{layer}.{part}": found for layer, found in layers.items() for part in ("weight", "bias")}


def _copy_rows(tensor: Tensor, given: Tensor, rows: _Rows) -> int:
    """Fill the rows of known classes and those after the classes, such as "no object". Return how many they are."""
    origins = [*rows.origins, *([row] for row in range(rows.source_classes, len(given)))]
    for row, given_rows in enumerate(origins):
        if given_rows:
            # For merged classes, this is a lower bound on the logarithm of their summed odds.
            shift = math.log(len(given_rows)) - _LATER_HEIR * (given_rows in origins[:row])
            tensor[row] = given[given_rows].mean(0) + (shift if tensor.ndim == 1 else 0)
    return sum(map(bool, origins))


def _reading_the_input(target: Checkpoint) -> list[str]:
    """The tensors whose shape follows the number of features. Asking the model spares a list of names."""
    arguments = target.model.arguments
    with torch.random.fork_rng(devices=[]):
        probe = type(target.model)(**{**arguments, "in_channels": arguments["in_channels"] + 1}).state_dict()
    return [name for name, tensor in target.model.state_dict().items() if probe[name].shape != tensor.shape]


def _backbone_overrides(path: str, theirs: Mapping[str, Any], target: Checkpoint, absent: list[str]) -> str:
    """Those that would give the target the source's backbone. Tensors can fit a network that reads them otherwise."""
    ours = target.model.arguments["backbone"]
    kinds = [description.get(TARGET) or description[KIND] for description in (theirs, ours)]
    if kinds[0] != kinds[1]:
        return f"the backbone {kinds[0]}, not {kinds[1]}. Choose its preset with model/backbone=NAME."
    fixed = getattr(target.model.backbone, "wiring_settings", ())
    wiring = {key: theirs.get(key) for key in fixed if key not in absent}
    overrides = " ".join(_differences("model.backbone", {**theirs, **wiring}, ours))
    require(
        not _differences("", wiring, ours), f"The weights of {path} are wired otherwise. It was built with {overrides}"
    )
    return overrides


def _changed_data(content: Mapping[str, Any], preprocessing: Preprocessing, target: Checkpoint) -> list[str]:
    """The overrides that would give the target the source's `data` settings, as far as both runs recorded them."""
    theirs, ours = preprocessing.to_dict(), target.preprocessing.to_dict()
    same_weights = _as_typed(theirs.pop("weights", None)) == _as_typed(ours.get("weights"))
    if theirs["features"] == ours["features"] and not same_weights:
        log.warning("The features' own weights differ from those that the starting model was trained with.")
    before = content["stratformer"]["run"].get("settings") or content.get("training", {}).get("identity", {})
    now = target.run.get("settings", {})
    for key in sorted({*before, *now} if before and now else ()):
        section, _, name = key.partition(".")
        if section == "data" and name not in ours and name.split(".")[0] not in ("dataset", "classes", "recode"):
            theirs[name], ours[name] = before.get(key), now.get(key)
    return _differences("data", theirs, ours)


def _differences(section: str, theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> list[str]:
    """The overrides that would give us their settings."""
    shown = {key: _as_typed(value) for key, value in theirs.items()}
    return [
        f"{'+' * (key not in ours)}{section}.{key}={text}"
        for key, text in shown.items()
        if text != _as_typed(ours.get(key))
    ]


def _as_typed(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_as_typed(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_as_typed, value)) + "]"
    if isinstance(value, Tensor):
        return f"{value.double().sum():.6g}"
    return "null" if value is None else f"{value:.12g}" if isinstance(value, float) else str(value)


def _abridged(names: list[str]) -> str:
    if len(names) <= _MOST_NAMED:
        return ", ".join(names)
    parts = Counter(name.split(".")[0] for name in names)
    return ", ".join(f"{count} tensors of {part}" for part, count in parts.items())
