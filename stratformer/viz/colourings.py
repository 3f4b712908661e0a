"""The ways in which the viewer can colour a cloud, each with its legend."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from stratformer.structures.cloud import PointCloud, field_key
from stratformer.structures.conventions import ASPRS_NAMES
from stratformer.viz.palette import class_colour as distinct_colour

if TYPE_CHECKING:
    from stratformer.data.classes import ClassMap

Entry = tuple[str, str]  # a legend's text and colour

_GREY = "#596273"
_MAX_CLASSES = 1000
_OBJECT_COLOURS = 250
_ASPRS_COLOURS = {
    0: "#7d8594",
    1: "#b488e0",
    2: "#d2b48a",
    3: "#b5d65a",
    4: "#86c45f",
    5: "#58b368",
    6: "#e4604e",
    9: "#4f9be8",
}


@dataclass
class Colouring:
    """One button of the viewer.

    Attributes:
        kind: "rgb" (`values` uint8 [N, 3]), "ramp" (uint8 [N]; 0 is missing, 1 to 255 span `limits`), or "classes" and
            "objects" (uint16 [N] indices into `entries`, which only "classes" lists in its legend).
    """

    name: str
    kind: str
    values: np.ndarray
    entries: list[Entry] = field(default_factory=list)
    limits: tuple[float, float] = (0.0, 1.0)
    note: str = ""


def colourings(
    cloud: PointCloud, height: np.ndarray, classes: ClassMap | None, label_field: str | None, instance_field: str | None
) -> list[Colouring]:
    """Those that the cloud has fields for."""
    found = []
    if cloud.has_colour and (colour := cloud.colour()).any():
        found.append(Colouring("RGB", "rgb", np.round(colour * 255).astype(np.uint8)))
    found += _class_colourings(cloud, classes, label_field)
    predicted, true = _numbers(cloud, "pred_instance"), _numbers(cloud, instance_field)
    if predicted is not None:
        found.append(_objects("Instance", predicted))
    if true is not None:
        found.append(_objects("Instance" if predicted is None else "True instance", true))
    if (score := _numbers(cloud, "pred_score")) is not None:
        found.append(_ramp("Score", score, (0.0, 1.0)))
    if (intensity := _numbers(cloud, "intensity")) is not None and intensity.any():
        found.append(_ramp("Intensity", intensity))
    return [*found, _ramp("Height", height)]


def _numbers(cloud: PointCloud, name: str | None) -> np.ndarray | None:
    values = cloud.fields.get(name) if name else None
    return (
        values.astype(np.float64) if values is not None and values.ndim == 1 and values.dtype.kind in "buif" else None
    )


def _class_colourings(cloud: PointCloud, classes: ClassMap | None, label_field: str | None) -> list[Colouring]:
    fields = {"Label": _numbers(cloud, label_field), "Prediction": _numbers(cloud, "pred_label")}
    codes = {name: np.nan_to_num(values, nan=-1) for name, values in fields.items() if values is not None}
    if not codes:
        return []
    distinct = np.unique(np.concatenate(list(codes.values())))
    is_asprs = field_key(label_field or "") == "classification"
    described = _describe_codes(distinct[:_MAX_CLASSES], classes, is_asprs)
    described += [("other codes", _GREY)] * (len(distinct) - len(described))
    entries = list(dict.fromkeys(described))
    entry_of_code = np.array([entries.index(entry) for entry in described], np.uint16)
    indices = {name: entry_of_code[np.searchsorted(distinct, values)] for name, values in codes.items()}
    found = [Colouring(name, "classes", values, entries) for name, values in indices.items()]
    if len(indices) == 2:
        unscored = np.array([colour == _GREY for _, colour in entries], bool)[indices["Label"]]
        if is_asprs and classes is None:
            unscored |= codes["Label"] == 0
        verdicts = np.where(unscored, 2, indices["Label"] != indices["Prediction"]).astype(np.uint16)
        legend = [("correct", "#a9c7c0"), ("wrong", "#f0453a"), ("not scored", _GREY)]
        note = "" if classes else "Codes are compared as they are. Pass --checkpoint to apply its class map."
        found.append(Colouring("Error", "classes", verdicts, legend, note=note))
    return found


def _describe_codes(codes: np.ndarray, classes: ClassMap | None, is_asprs: bool) -> list[Entry]:
    def colour(code: int, index: int) -> str:
        return _ASPRS_COLOURS.get(code) or distinct_colour(12 + code % 256) if is_asprs else distinct_colour(index)

    if classes is not None:
        known: dict[float, Entry] = {
            code: (name, colour(classes.output_codes[index], index))
            for index, name in enumerate(classes.names)
            for code in classes.codes[index]
        }
        return [known.get(code, ("unlabelled" if code < 0 else "ignored", _GREY)) for code in codes.tolist()]
    names = ASPRS_NAMES if is_asprs else {}
    return [
        (f"{code:.10g} {names.get(code, '')}".strip(), colour(int(code), int(code)))
        if code >= 0
        else ("unlabelled", _GREY)
        for code in codes.tolist()
    ]


def _objects(name: str, ids: np.ndarray) -> Colouring:
    member = ids >= 0
    distinct, index = np.unique(ids[member], return_inverse=True)
    values = np.zeros(len(ids), np.uint16)
    values[member] = 1 + index % _OBJECT_COLOURS
    entries = [("no object", _GREY), *(("", distinct_colour(number)) for number in range(_OBJECT_COLOURS))]
    return Colouring(name, "objects", values, entries, note=f"{len(distinct):,} object{'s' * (len(distinct) != 1)}")


def _ramp(name: str, values: np.ndarray, limits: tuple[float, float] | None = None) -> Colouring:
    known = np.isfinite(values)
    if limits is None:  # a few outliers would use up the colours
        limits = tuple(np.quantile(values[known], [0.005, 0.995]).tolist()) if known.any() else (0.0, 1.0)
    share = np.clip((np.where(known, values, limits[0]) - limits[0]) / (limits[1] - limits[0] or 1.0), 0, 1)
    return Colouring(name, "ramp", np.where(known, 1 + np.round(254 * share), 0).astype(np.uint8), limits=limits)
