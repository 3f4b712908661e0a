"""Settings for a folder: a shipped recipe for its kind of scan, with the folder's own lengths, classes and features."""

import math
from collections import Counter
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import numpy as np

from stratformer._yaml import parse_yaml
from stratformer.data.augment.pipeline import build_augmentation
from stratformer.data.classes import ClassMap
from stratformer.data.features.base import build_feature, spelled_out
from stratformer.data.frames import METRES_PER_UNIT
from stratformer.data.inspection.findings import Findings
from stratformer.data.inspection.labels import class_counts
from stratformer.data.inspection.splits import VAL_SHARE
from stratformer.data.inspection.summary import FileSummary

_CONFIGS = files("stratformer.configs")
_MAX_CLASS_WEIGHT = 3.0
_KINDS = {"lidar": "an outdoor survey", "tabletop": "single views of a depth camera", "general": "rooms or objects"}
# Lengths are in voxels here, and are scaled like those of the shipped recipes.
_GENERAL_RECIPE = """
data: {voxel_size: 1, features: [normals, "height:40"], crop_points: 8000, crop_balance: 0.3}
tiling: {max_points: 16000}
"""


@dataclass
class Experiment:
    """`settings` is the content of an experiment file; `reasons` explains some of them, by dotted key."""

    settings: dict[str, Any]
    reasons: dict[str, str]


def design_experiment(
    findings: Findings, voxel_size: float | None = None, up_axis: str | None = None, columns: str | None = None
) -> Experiment:
    """Only the training files decide settings; the other splits only have to have the features too."""
    classes, train = findings.classes, findings.splits["train"]
    assert classes is not None
    kind, found_axis = _kind_and_up_axis(train)
    spacing = float(np.median([file.shape.spacing for file in train]))
    size = voxel_size or _rounded(_voxel_size(kind, train, spacing))
    recipe = _recipe(kind, size, bool(classes.things))
    offered = recipe["data"]["features"]
    features = [each for each in offered if findings.unit == 1 or not build_feature(each).needs_metres]
    voxels = sum(file.points * file.shape.voxels_per_point(size) for file in train)
    strip = {} if "val" in findings.splits else {"val_strip": VAL_SHARE}
    # With a few scans that seem to lie on their side, the axis is left for training to check.
    doubtful = kind == "general" and found_axis == "z" and any(file.shape.up_axis != "z" for file in findings.used)
    unit_names = (name for name, metres in METRES_PER_UNIT.items() if np.isclose(metres, findings.unit or 0, 1e-9))
    own = {
        "root": str(findings.root.resolve()),
        "dataset": {"splits": _listed_splits(findings), "columns": columns} | strip,
        "label_field": findings.label_field,
        "instance_field": findings.instance_field,
        "classes": _class_entries(classes),
        "ignore": list(classes.ignore),
        "up_axis": up_axis or (None if doubtful else found_axis),
        "unit": next(unit_names, findings.unit),
        "voxel_size": size,
        "features": _features(features, findings.used),
    }
    data = own | {key: value for key, value in recipe["data"].items() if key not in own}
    _fit_to_classes(data, classes)
    backbone = [entry for entry in recipe.get("defaults", ()) if "override /model/backbone" in entry]
    groups = [{"override /data": "folder"}, {"override /model": "panoptic" if classes.things else "semantic"}]
    settings: dict[str, Any] = {"defaults": groups + backbone, "data": data}
    settings |= {key: value for key, value in recipe.items() if key not in settings}
    settings.setdefault("loss", {})["class_weights"] = _weights(class_counts(classes, findings.labels(train)))
    settings.setdefault("trainer", {})["max_steps"] = _steps(voxels)
    if "optimizer" in settings:  # A rate in a user's file would otherwise count as their choice for fine-tuning too.
        settings["finetuning"] = parse_yaml((_CONFIGS / "train.yaml").read_bytes(), "train")["finetuning"]
    reasons = {
        "finetuning": "with init_from: a factor on optimizer.lr, and the warm-up",
        "data": f"The scans look like {_KINDS[kind]}.",
        "data.up_axis": "given" if up_axis else "toward the camera" if kind == "tabletop" else "from the coordinates",
        "data.voxel_size": f"points lie {spacing:.3g} apart; all lengths are in the files' units",
        "data.features": "only what every file has",
        "loss.class_weights": f"root of the rarity beside the commonest class, at most {_MAX_CLASS_WEIGHT:g}",
        "trainer.max_steps": f"for about {_rounded(voxels):,.0f} training voxels",
    }
    return Experiment(settings, reasons)


def _kind_and_up_axis(train: list[FileSummary]) -> tuple[str, str]:
    def kind_and_axis(file: FileSummary) -> tuple[str, str]:
        if file.is_georeferenced or file.varies("number_of_returns"):
            return "lidar", "z"
        return "tabletop" if file.shape.from_camera else "general", file.shape.up_axis

    return Counter(map(kind_and_axis, train)).most_common(1)[0][0]


def _voxel_size(kind: str, train: list[FileSummary], spacing: float) -> float:
    """A few spacings; more where scans are so dense that a crop would otherwise show too little of them."""
    if kind == "lidar":
        return float(np.clip(np.median([file.shape.height for file in train]) / 60, 2.5 * spacing, 10 * spacing))
    return spacing * float(np.clip(math.sqrt(np.median([file.points for file in train]) / 20_000), 1.8, 6))


def _recipe(kind: str, voxel_size: float, panoptic: bool) -> dict[str, Any]:
    shipped = _CONFIGS / "experiment" / f"{kind}.yaml"
    recipe: dict[str, Any] = parse_yaml(_GENERAL_RECIPE if kind == "general" else shipped.read_bytes(), kind)
    data = recipe["data"]
    factor = voxel_size / data["voxel_size"]
    for index, description in enumerate(data["features"]):
        feature = build_feature(description)
        if lengths := _lengths(feature, factor):
            kind, *_ = (spelled := spelled_out(description) | lengths).values()
            short = isinstance(description, str) and len(spelled) == 2
            data["features"][index] = f"{kind}:{next(iter(lengths.values())):g}" if short else spelled
    for name, description in data.get("augment", {}).items():
        if description is not None:
            description.update(_lengths(build_augmentation(name, description), factor))
    # These suit the recipe's own data set: its split, its number of scenes, its objects.
    for key in ("validation", "checkpoint_every_steps", *(() if panoptic else ("instances", "instance_loss"))):
        recipe.pop(key, None)
    if not panoptic:
        recipe.get("model", {}).pop("decoder", None)
        data.get("augment", {}).pop("paste", None)
    return recipe


def _lengths(part: Any, factor: float) -> dict[str, Any]:
    """The settings that a feature or an augmentation declares as lengths, scaled."""
    values = {name: np.multiply(getattr(part, name), factor) for name in getattr(part, "lengths", ())}
    return {name: np.vectorize(_rounded)(value).tolist() for name, value in values.items()}


def _features(recipe_features: list[Any], used: list[FileSummary]) -> list[Any]:
    """The recipe's geometric features, and of the stored ones those that every file has."""
    geometric = [description for description in recipe_features if not build_feature(description).fields]
    stored = ["signed_colour"] if all(file.varies("colour") for file in used) else []
    has_returns = all({"returnnumber", "numberofreturns"} <= file.ranges.keys() for file in used)
    has_returns &= all(build_feature(description).stored != "returns" for description in geometric)
    if has_returns and any(file.varies("number_of_returns") for file in used):
        stored.append("returns")
    if not stored and all(file.varies("intensity") for file in used):  # a last resort: it differs between sensors
        stored.append("intensity")
    return stored + geometric


def _fit_to_classes(data: dict[str, Any], classes: ClassMap) -> None:
    if "crop_classes" in data:
        data["crop_classes"] = [classes.names[index] for index in classes.things] or None
    if "signed_colour" in data["features"]:
        data.setdefault("augment", {}).setdefault("colour_jitter", {})
    else:
        data["augment"] = {name: value for name, value in data.get("augment", {}).items() if "colour" not in name}


def _listed_splits(findings: Findings) -> dict[str, list[str]] | None:
    """The files of the splits whose folders do not hold exactly the files to use, or None if all do.

    The lists end up in the checkpoint, where they would hide the same split of any other data folder.
    """
    present = [*(file.name for file in findings.files), *findings.unreadable, *findings.passed_over]
    listed = {}
    for split in ("train", "val", "test"):
        names = [file.name for file in findings.splits.get(split, [])]
        if (names or split == "test") and set(names) != {name for name in present if name.startswith(f"{split}/")}:
            listed[split] = names
    return listed or None


def _class_entries(classes: ClassMap) -> list[dict[str, Any]]:
    entries = classes.to_dict()["classes"]
    for entry in entries:
        if len(entry["codes"]) == 1:
            del entry["output"]
        if not entry["thing"]:
            del entry["thing"]
    return entries


def _weights(counts: list[int]) -> list[float]:
    return [round(min(math.sqrt(max(counts) / max(count, 1)), _MAX_CLASS_WEIGHT), 2) for count in counts]


def _steps(voxels: float) -> int:
    """Grows with the root of the data: more scans need more steps, but fewer passes over each."""
    return int(np.clip(round(14 * math.sqrt(voxels), -2), 500, 300_000))


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
