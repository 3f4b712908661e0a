"""The viewer: one HTML page that holds a cloud, or a sample of it, and draws it with WebGL."""

from __future__ import annotations

import base64
import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from stratformer.errors import InputError
from stratformer.io import CloudReader, PointCloud, open_cloud
from stratformer.io.reader import MemoryReader
from stratformer.io.sampling import sample_points
from stratformer.structures.conventions import INSTANCE_FIELDS, LABEL_FIELDS
from stratformer.viz.colourings import Colouring, colourings
from stratformer.viz.page import asset, write_page

if TYPE_CHECKING:
    from stratformer.data.classes import ClassMap

MAX_POINTS = 1_000_000


def write_view(
    source: str | os.PathLike[str] | CloudReader | PointCloud,
    path: str | os.PathLike[str],
    *,
    classes: ClassMap | None = None,
    label_field: str | None = None,
    instance_field: str | None = None,
    up: tuple[float, float, float] = (0.0, 0.0, 1.0),
    max_points: int = MAX_POINTS,
    title: str | None = None,
    first: str | None = None,
    extra: Sequence[Colouring] = (),
) -> str:
    """Writes the page and returns its sentence on how many points it shows.

    Args:
        source: a point-cloud file, its reader, or a cloud.
        path: the page.
        classes: gives the codes their names, and says which count as the same class. Without it, codes are shown.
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
    title = title or reader.path.name
    xyz = cloud.xyz @ _upright(np.array(up, np.float64)).T
    label_field, instance_field = (
        _field(cloud, label_field, LABEL_FIELDS),
        _field(cloud, instance_field, INSTANCE_FIELDS),
    )
    choices = colourings(cloud, xyz[:, 2], classes, label_field, instance_field)
    choices += [replace(choice, values=choice.values[rows]) for choice in extra]
    summary = _summary(len(cloud), finite, reader.num_points)
    scene = {
        "title": title,
        "summary": summary,
        "positions": _encoded(_normalised(xyz)),
        "colourings": [_as_json(choice) for choice in choices],
        "first": first if any(choice.name == first for choice in choices) else _most_telling(choices),
    }
    data = json.dumps(scene, allow_nan=False).replace("<", "\\u003c")  # no name can close the script element
    scripts = "".join(f"<script>\n{asset(name)}</script>\n" for name in ("camera.js", "renderer.js", "viewer.js"))
    body = f'{asset("viewer.html")}<script id="scene" type="application/json">{data}</script>\n{scripts}'
    write_page(path, title, "viewer.css", body)
    return summary


def _field(cloud: PointCloud, given: str | None, usual: tuple[str, ...]) -> str | None:
    return next((name for name in (given, *usual) if name and name in cloud.fields), None)


def _most_telling(choices: list[Colouring]) -> str:
    names = {choice.name for choice in choices if choice.name == "Prediction" or choice.values.any()}
    return next((name for name in ("Prediction", "RGB", "Label") if name in names), "Height")


def _upright(up: np.ndarray) -> np.ndarray:
    """A rotation whose last row is `up`."""
    up = up / np.linalg.norm(up)
    right = np.eye(3)[0 if abs(up[0]) < 0.9 else 1]
    right = right - up * (right @ up)
    right /= np.linalg.norm(right)
    return np.stack([right, np.cross(up, right), up])


def _normalised(xyz: np.ndarray) -> np.ndarray:
    """float32, with the bulk of the points in the unit ball. Survey coordinates would not survive float32 otherwise."""
    if not len(xyz):
        return xyz.astype(np.float32)
    low, high = np.quantile(xyz, [0.002, 0.998], axis=0)
    return ((xyz - (low + high) / 2) / (np.linalg.norm(high - low) / 2 or 1.0)).clip(-1e6, 1e6).astype(np.float32)


def _summary(shown: int, finite: int, rows: int) -> str:
    text = f"{shown:,} points" if shown == finite else f"Subsampled: {shown:,} of {finite:,} points, drawn at random"
    return text if finite == rows else f"{text}; {rows - finite:,} rows without finite coordinates are left out"


def _as_json(colouring: Colouring) -> dict[str, Any]:
    return {**vars(colouring), "values": _encoded(colouring.values)}


def _encoded(values: np.ndarray) -> str:
    return base64.b64encode(values.astype(values.dtype.newbyteorder("<")).tobytes()).decode()
