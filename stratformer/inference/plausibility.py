"""Notices input that is unlike the training data: other units, another density, or a feature left blank."""

from __future__ import annotations

import math
import warnings
from typing import Any

import numpy as np

from stratformer.data.points import Points
from stratformer.data.store.statistics import point_spacing
from stratformer.inference.tiles.blocks import SpooledScene

_LARGEST_USUAL_RATIO = 2.4  # of point spacings: about six times the density. Feet give 3.28.
_FEWEST_POINTS = 100
_METRES_PER_UNIT = {"feet": 0.3048, "inches": 0.0254, "centimetres": 0.01, "millimetres": 0.001}


def warn_about_input(scene: SpooledScene, points: Points, statistics: dict[str, Any] | None) -> None:
    """`points` is a part of the scene at its full density."""
    if len(points) < _FEWEST_POINTS:
        return
    for name in ("colour", "intensity"):  # LAS has these fields whether or not anything filled them in.
        if name in points.attributes and not points.attributes[name].any():
            warnings.warn(
                f"{scene.name}: the model uses {name}, but here it is zero at every point. "
                f"Export the file with it, or use a model trained without {name}.",
                stacklevel=1,
            )
    if _looks_like_degrees(scene.low, scene.high):
        warnings.warn(
            f"{scene.name}: x and y look like degrees of longitude and latitude, so the labels will be wrong. "
            "Reproject the file to a system in the training data's unit, such as UTM in metres.",
            stacklevel=1,
        )
        return
    trained = (statistics or {}).get("spacing")
    spacing = point_spacing(points.xyz) if trained else 0.0
    if trained and spacing > 0 and abs(math.log(spacing / trained)) > math.log(_LARGEST_USUAL_RATIO):
        warnings.warn(
            f"{scene.name}: its points are {spacing:.3g} apart, but those of the training data were {trained:.3g} "
            f"apart. {_remedy(spacing / trained)} If the units are right, the density differs, which costs accuracy.",
            stacklevel=1,
        )


def _looks_like_degrees(low: np.ndarray, high: np.ndarray) -> bool:
    """A degree is some 100 km, so beside heights in metres the scene becomes a needle."""
    extent = high - low
    return bool(np.abs([low[:2], high[:2]]).max() <= 360 and 0 < extent[:2].max() < extent[2] / 100)


def _remedy(ratio: float) -> str:
    """Names the unit that best explains a spacing `ratio` times the training data's."""
    units = sorted(_METRES_PER_UNIT.items(), key=lambda unit: abs(abs(math.log(ratio)) + math.log(unit[1])))
    unit, metres = units[0]
    theirs, ours, scale = (unit, "metres", metres) if ratio > 1 else ("metres", unit, 1 / metres)
    return f"If its units are {theirs} and the model's are {ours}, convert them: `predict --scale {scale:.6g}`."
