"""The viewer: one HTML page that holds a cloud, or a sample of it, and draws it with WebGL."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from stratformer.errors import InputError
from stratformer.io import CloudReader, PointCloud, open_cloud
from stratformer.io.reader import MemoryReader
from stratformer.io.sampling import sample_points
from stratformer.structures.cloud import Units, field_key
from stratformer.structures.conventions import INSTANCE_FIELDS, LABEL_FIELDS
from stratformer.viz.colourings import Colouring, colourings, ramp
from stratformer.viz.page import asset, data_script, encoded, scripts, write_page

if TYPE_CHECKING:
    from stratformer.data.classes import ClassMap

Source = str | os.PathLike[str] | CloudReader | PointCloud

MAX_POINTS = 1_000_000
METRES_PER_DEGREE = 111_195.0
VIEWER_SCRIPTS = ("common.js", "gestures.js", "camera.js", "renderer.js", "colouring.js", "viewer.js")
_UNIT_NAMES = {1.0: "m", 0.3048: "ft", 0.3048006: "US ft", 0.01: "cm", 0.001: "mm"}


def write_view(source: Source, path: str | os.PathLike[str], **options: Any) -> str:
    """Writes the page and returns its sentence on how many points it shows. The options are those of `scene_of`."""
    scene = scene_of(source, **options)
    start = '<script>const viewer = new Viewer(readData("scene"), document.body);</script>'
    body = asset("viewer.html") + data_script("scene", scene) + scripts(*VIEWER_SCRIPTS) + start
    write_page(path, scene["title"], "viewer.css", body)
    return str(scene["summary"])


def scene_of(
    source: Source,
    *,
    classes: ClassMap | Mapping[int, str] | None = None,
    label_field: str | None = None,
    instance_field: str | None = None,
    up: tuple[float, float, float] = (0.0, 0.0, 1.0),
    max_points: int = MAX_POINTS,
    title: str | None = None,
    first: str | None = None,
    extra: Sequence[Colouring] = (),
) -> dict[str, Any]:
    """What the viewer's script needs of a cloud.

    Args:
        source: a point-cloud file, its reader, or a cloud.
        classes: a class map, which also says which codes count as the same class, or just names for codes.
        label_field, instance_field: the fields with the truth, if they have none of the usual names.
        up: the direction that points up.
        max_points: a larger cloud is sampled at random.
        title: by default the file's name.
        first: the colouring in which the page opens.
        extra: more colourings, with a value for each row of the source.
    """
    if max_points < 1:
        raise InputError(f"The number of points to show must be at least 1, not {max_points}.")
    if isinstance(source, PointCloud):
        source = MemoryReader.of(source, Path("points"))
    reader = source if isinstance(source, CloudReader) else open_cloud(source)
    cloud, rows, finite = sample_points(reader, max_points)
    centre, matrix, height = _frame(cloud.xyz, np.array(up, np.float64), cloud.units)
    truth = _field(cloud, label_field, LABEL_FIELDS), _field(cloud, instance_field, INSTANCE_FIELDS)
    replaced = {choice.name for choice in extra}
    choices = [*colourings(cloud, classes, *truth), height]
    if "classification_predicted" in (reader.note or "") and field_key(truth[0] or "") == "classification":
        # `predict` wrote it, so it is no truth, and would show the model as flawless.
        choices = [
            replace(choice, name="Classification", subject="class in the file") if choice.name == "Label" else choice
            for choice in choices
        ]
        replaced.add("Error")
    choices = [choice for choice in choices if choice.name not in replaced]
    choices += [replace(choice, values=choice.values[rows]) for choice in extra]
    in_degrees = cloud.units is not None and cloud.units.kind == "geographic"
    return {
        "title": title or reader.path.name,
        "summary": _summary(len(cloud), finite, reader.num_points),
        "positions": encoded(((cloud.xyz - centre) @ matrix.T).clip(-1e6, 1e6).astype(np.float32)),
        "centre": centre.tolist(),
        "toFile": np.linalg.inv(matrix).tolist(),
        "decimals": [8, 8, 3] if in_degrees else [3, 3, 3],
        "colourings": [_as_json(choice) for choice in choices],
        "first": first if any(choice.name == first for choice in choices) else _most_telling(choices),
    }


def _field(cloud: PointCloud, given: str | None, usual: tuple[str, ...]) -> str | None:
    return next((name for name in (given, *usual) if name and name in cloud.fields), None)


def _most_telling(choices: list[Colouring]) -> str:
    names = {choice.name for choice in choices if choice.name == "Prediction" or choice.values.any()}
    return next((name for name in ("Prediction", "RGB", "Label") if name in names), "Height")


def _frame(xyz: np.ndarray, up: np.ndarray, units: Units | None) -> tuple[np.ndarray, np.ndarray, Colouring]:
    """A centre and a matrix that put the bulk of the points into the unit ball, upright and true to scale; and heights.

    Survey coordinates would not survive float32 otherwise.
    """
    sample = xyz[:: len(xyz) // 100_000 + 1] if len(xyz) else np.zeros((1, 3))
    centre = np.median(sample, axis=0)
    horizontal, vertical, kind = units or Units(1.0, 1.0)
    sizes = np.array([horizontal, horizontal, vertical])
    if kind == "geographic":
        sizes[:2] *= METRES_PER_DEGREE * np.array([max(abs(np.cos(np.radians(centre[1] * horizontal))), 1e-3), 1])
    is_turned = kind == "geocentric" and centre.any()
    rotation = _upright(centre if is_turned else up)
    matrix = rotation * sizes
    low, high = np.quantile((sample - centre) @ matrix.T, [0.002, 0.998], axis=0)
    centre = centre + np.linalg.solve(matrix, (low + high) / 2)
    unit = _UNIT_NAMES.get(round(vertical, 7), f"units of {vertical:g} m") if units else "the file's unit"
    height = ramp("Height", (xyz - centre * is_turned) @ rotation[2], unit)
    return centre, matrix / (np.hypot.reduce(high - low) / 2 or 1.0), height


def _upright(up: np.ndarray) -> np.ndarray:
    """A rotation whose last row is `up`."""
    up = up / np.linalg.norm(up)
    right = np.eye(3)[0 if abs(up[0]) < 0.9 else 1]
    right = right - up * (right @ up)
    right /= np.linalg.norm(right)
    return np.stack([right, np.cross(up, right), up])


def _summary(shown: int, finite: int, rows: int) -> str:
    text = f"{shown:,} points" if shown == finite else f"Subsampled: {shown:,} of {finite:,} points, drawn at random"
    return text if finite == rows else f"{text}; {rows - finite:,} rows without finite coordinates are left out"


def _as_json(colouring: Colouring) -> dict[str, Any]:
    dtype = np.float32 if colouring.kind == "ramp" else np.min_scalar_type(max(len(colouring.entries) - 1, 0))
    return {**vars(colouring), "values": encoded(colouring.values.astype(dtype))}
