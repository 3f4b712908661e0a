"""The ways in which the viewer can colour a cloud, each with its legend."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from stratformer.structures.cloud import PointCloud, field_key
from stratformer.structures.conventions import ASPRS_NAMES
from stratformer.viz.palette import GREY, class_colour

if TYPE_CHECKING:
    from stratformer.data.classes import ClassMap

Entry = tuple[str, str]  # a legend's text and colour

FEATURE_FIELDS = ("pred_feature_0", "pred_feature_1", "pred_feature_2")
_MAX_CLASSES = 1000
_OBJECT_COLOURS = 250


@dataclass
class Colouring:
    """One button of the viewer.

    Attributes:
        kind: "rgb" (`values` uint8 [N, 3]), "ramp" (floats [N], of which the colours span `limits`), or "classes" and
            "objects" ([N] indices into `entries`).
        subject: what an entry is, where the page says that it is hidden, such as "true class".
    """

    name: str
    kind: str
    values: np.ndarray
    entries: list[Entry] = field(default_factory=list)
    limits: tuple[float, float] = (0.0, 1.0)
    unit: str = ""
    subject: str = ""
    note: str = ""


def colourings(
    cloud: PointCloud, classes: ClassMap | Mapping[int, str] | None, label_field: str | None, instance_field: str | None
) -> list[Colouring]:
    """Those that the cloud has fields for."""
    found = []
    if cloud.has_colour and (colour := cloud.colour()).any():
        found.append(Colouring("RGB", "rgb", np.round(colour * 255).astype(np.uint8)))
    by_class = _class_colourings(cloud, classes, label_field)
    found += by_class + _object_colourings(cloud, instance_field, {choice.name: choice for choice in by_class})
    components = [values for name in FEATURE_FIELDS if (values := _numbers(cloud, name)) is not None]
    if len(components) == 3:
        colour = np.nan_to_num(np.stack(components, axis=1)).clip(0, 255).astype(np.uint8)
        found.append(Colouring("Features", "rgb", colour, note="Their first three principal components."))
    if (score := _numbers(cloud, "pred_score")) is not None:
        found.append(Colouring("Score", "ramp", score, unit="probability"))
    if (intensity := _numbers(cloud, "intensity")) is not None and np.nan_to_num(intensity).any():
        found.append(ramp("Intensity", intensity, "as stored"))
    return found


def ramp(name: str, values: np.ndarray, unit: str) -> Colouring:
    """A few outliers would use up the colours, so the ends are clipped."""
    known = values[np.isfinite(values)]
    low, high = np.quantile(known, [0.005, 0.995]).tolist() if len(known) else (0.0, 1.0)
    return Colouring(name, "ramp", values, limits=(low, high), unit=unit)


def _numbers(cloud: PointCloud, name: str | None) -> np.ndarray | None:
    """With NaN for no data."""
    values = cloud.fields.get(name) if name else None
    if name is None or values is None or values.ndim != 1 or values.dtype.kind not in "buif":
        return None
    return np.where(cloud.missing(name), np.nan, values.astype(np.float64))


def _class_colourings(
    cloud: PointCloud, classes: ClassMap | Mapping[int, str] | None, label_field: str | None
) -> list[Colouring]:
    fields = {"Label": _numbers(cloud, label_field), "Prediction": _numbers(cloud, "pred_label")}
    codes = {name: np.nan_to_num(values, nan=-1, posinf=-1) for name, values in fields.items() if values is not None}
    if not codes:
        return []
    distinct = np.unique(np.concatenate(list(codes.values())))
    is_asprs = field_key(label_field or "") == "classification"
    has_map = classes is not None and not isinstance(classes, Mapping)
    described = _describe_codes(distinct[:_MAX_CLASSES].tolist(), classes or {}, ASPRS_NAMES if is_asprs else {})
    described += [("other codes", GREY)] * (len(distinct) - len(described))
    entries = list(dict.fromkeys(described))
    entry_of_code = np.array([entries.index(entry) for entry in described], np.uint16)
    indices = {name: entry_of_code[np.searchsorted(distinct, values)] for name, values in codes.items()}
    subjects = {"Label": "true class", "Prediction": "predicted class"}
    found = [Colouring(name, "classes", values, entries, subject=subjects[name]) for name, values in indices.items()]
    if len(indices) == 2:
        unscored = np.array([colour == GREY for _, colour in entries], bool)[indices["Label"]]
        if is_asprs and not has_map:
            unscored |= codes["Label"] == 0
        verdicts = np.where(unscored, 2, indices["Label"] != indices["Prediction"])
        legend = [("correct", "#a9c7c0"), ("wrong", "#f0453a"), ("not scored", GREY)]
        note = "" if has_map else "Codes are compared as they are. Pass --checkpoint to apply its class map."
        found.append(Colouring("Error", "classes", verdicts, legend, subject="verdict", note=note))
    return found


def _describe_codes(codes: list[float], classes: ClassMap | Mapping[int, str], usual: Mapping[int, str]) -> list[Entry]:
    if isinstance(classes, Mapping):
        names: dict[float, str] = {**usual, **classes}  # type: ignore[dict-item]
        return [
            (f"{code:.10g} {names.get(code, '')}".strip(), class_colour(int(code)))
            if code >= 0
            else ("unlabelled", GREY)
            for code in codes
        ]
    known: dict[float, Entry] = {
        code: (name, class_colour(output))
        for name, output, members in zip(classes.names, classes.output_codes, classes.codes, strict=True)
        for code in (*members, output)
    }
    return [known.get(code, ("unlabelled" if code < 0 else "ignored", GREY)) for code in codes]


def _object_colourings(
    cloud: PointCloud, instance_field: str | None, by_class: dict[str, Colouring]
) -> list[Colouring]:
    predicted, true = _numbers(cloud, "pred_instance"), _numbers(cloud, instance_field)
    found = []
    if predicted is not None:
        found.append(_objects("Instance", "predicted object", predicted, by_class.get("Prediction"), 0))
    if true is not None:
        name, first_colour = ("True instance", len(found[0].entries)) if found else ("Instance", 0)
        found.append(_objects(name, "true object", true, by_class.get("Label"), first_colour))
    if len(found) == 2:
        _share_colours(*found)
    return found


def _objects(name: str, subject: str, ids: np.ndarray, classes: Colouring | None, first_colour: int) -> Colouring:
    """Each is named by its id and by the class of most of its points."""
    member = ids >= 0
    distinct, index = np.unique(ids[member], return_inverse=True)
    values = np.zeros(len(ids), np.int64)
    values[member] = 1 + index
    kinds = ["object"] * len(distinct)
    if classes is not None:
        for number, entry, _ in _pairs(index, classes.values[member]):
            kinds[number] = classes.entries[entry][0]
    entries = [
        (f"{kind} #{id_:.15g}", class_colour((first_colour + number) % _OBJECT_COLOURS))
        for number, (kind, id_) in enumerate(zip(kinds, distinct.tolist(), strict=True))
    ]
    note = f"{len(distinct):,} object{'s' * (len(distinct) != 1)}"
    return Colouring(name, "objects", values, [("no object", GREY), *entries], subject=subject, note=note)


def _share_colours(predicted: Colouring, true: Colouring) -> None:
    """A true object takes the colour of the predicted one that finds it: one whose IoU with it is over a half."""
    sizes, true_sizes = np.bincount(predicted.values), np.bincount(true.values)
    for mine, theirs, shared in _pairs(predicted.values, true.values):
        if mine and theirs and 3 * shared > sizes[mine] + true_sizes[theirs]:
            true.entries[theirs] = true.entries[theirs][0], predicted.entries[mine][1]


def _pairs(first: np.ndarray, second: np.ndarray) -> list[list[int]]:
    """Each pair of values that share a row, and in how many rows: the rarest first."""
    base = int(second.max(initial=0)) + 1
    keys, counts = np.unique(first * base + second, return_counts=True)
    return np.stack([*np.divmod(keys, base), counts], axis=1)[np.argsort(counts, kind="stable")].tolist()
