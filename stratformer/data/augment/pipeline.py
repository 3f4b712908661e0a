"""The augmentations of a run: built by name from the config, and applied in one fixed order."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from stratformer.data.points import Points
from stratformer.errors import InputError

Draw = Callable[[np.random.Generator], Points]
Augmentation = Callable[[Points, np.random.Generator, Draw], Points]

# These see the file's own coordinates, in which a sensor's position still has a meaning.
_IN_FILE_FRAME = {"paste": "pasting:PasteObjects"}
# These see the crop's centre at the origin.
_CENTRED = {
    "mix": "transforms:Mix",
    "thin": "transforms:Thin",
    "stretch": "transforms:Stretch",
    "scale": "transforms:Scale",
    "flip": "transforms:Flip",
    "rotate": "transforms:Rotate",
    "terrain": "transforms:Terrain",
    "tilt": "transforms:Tilt",
    "elastic": "transforms:Elastic",
    "jitter": "transforms:Jitter",
    "colour_jitter": "transforms:ColourJitter",
    "colour_drop": "transforms:ColourDrop",
}


class Augmentations:
    """Built from ``{name: arguments}``, where null switches one off.

    The order is that of the tables above and not of the config, where it would depend on how files were merged.
    """

    def __init__(self, settings: Mapping[str, Any] | None) -> None:
        names = [*_IN_FILE_FRAME, *_CENTRED]
        if not isinstance(settings := settings or {}, Mapping):
            raise InputError(f"data.augment must map names to arguments, as in {{rotate: {{}}}}, not {settings!r}.")
        for name in settings:
            if name not in names:
                raise InputError(f"Unknown augmentation data.augment.{name}. Choose from {', '.join(names)}.")
        self._in_file_frame, self._centred = (
            [_build(name, target, settings[name]) for name, target in table.items() if settings.get(name) is not None]
            for table in (_IN_FILE_FRAME, _CENTRED)
        )

    @property
    def adds_points(self) -> bool:
        return any(getattr(step, "adds_points", False) for step in self._in_file_frame + self._centred)

    def __call__(self, points: Points, centre: np.ndarray, rng: np.random.Generator, draw: Draw) -> Points:
        """Returns the augmented points with ``centre`` at the origin. ``draw`` gives part of a random scene."""
        for step in self._in_file_frame:
            points = step(points, rng, draw)
        points = replace(points, xyz=points.xyz - centre)
        for step in self._centred:
            points = step(points, rng, draw)
        return points


def _build(name: str, target: str, arguments: Any) -> Augmentation:
    kind = pkgutil.resolve_name(f"stratformer.data.augment.{target}")
    accepted = inspect.signature(kind).parameters
    if not isinstance(arguments, Mapping) or not set(arguments) <= set(accepted):
        raise InputError(
            f"data.augment.{name} takes {', '.join(accepted)} ({{}} for the defaults, null for off), not {arguments!r}."
        )
    try:
        return kind(**arguments)
    except InputError as error:
        raise InputError(f"data.augment.{name}: {error}") from None
