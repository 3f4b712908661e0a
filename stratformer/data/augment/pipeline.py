"""The augmentation slot. An augmentation is any callable `(points, rng, draw) -> points`.

It may set `adds_points`, name its `lengths`, and ask for the file's own coordinates with `in_file_frame`.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from stratformer.data.points import Points
from stratformer.settings import reject_unknown, require
from stratformer.slots import KIND, TARGET, Slot

Draw = Callable[[np.random.Generator], Points]

# In the order in which they run, which must not depend on how config files were merged.
AUGMENTATIONS = {
    "paste": "stratformer.data.augment.pasting:PasteObjects",
    **{
        kind: f"stratformer.data.augment.transforms:{kind.title().replace('_', '')}"
        for kind in (
            *("mix", "thin", "crop", "stretch", "scale", "flip", "rotate", "terrain", "tilt", "elastic", "jitter"),
            *("auto_contrast", "colour_jitter", "colour_drop"),
        )
    },
}


def build_augmentation(name: str, description: Any) -> Any:
    """An entry of `data.augment`, whose name is its kind unless it gives another or a `_target_`."""
    section = f"data.augment.{name}"
    require(
        isinstance(description, Mapping), f"{section} is {{}} for the defaults, or null for off, not {description}."
    )
    if description.get(TARGET) is None and KIND not in description:
        reject_unknown([name], AUGMENTATIONS, "data.augment")
    return Slot(section, AUGMENTATIONS, name).build(description)


class Augmentations:
    """Built from `{name: settings}`, where null switches one off. Other names follow the built-in ones, sorted."""

    def __init__(self, settings: Mapping[str, Any] | None) -> None:
        settings = settings or {}
        require(
            isinstance(settings, Mapping), f"data.augment maps names to settings, as in {{rotate: {{}}}}: {settings}"
        )
        names = [*AUGMENTATIONS, *sorted(settings.keys() - AUGMENTATIONS.keys(), key=str)]
        self._steps = [build_augmentation(name, settings[name]) for name in names if settings.get(name) is not None]

    @property
    def adds_points(self) -> bool:
        return any(getattr(step, "adds_points", False) for step in self._steps)

    def __call__(self, points: Points, centre: np.ndarray, rng: np.random.Generator, draw: Draw) -> Points:
        """Returns the augmented points with `centre` at the origin. `draw` gives part of a random scene."""
        early = [step for step in self._steps if getattr(step, "in_file_frame", False)]
        for step in early:
            points = step(points, rng, draw)
        points = replace(points, xyz=points.xyz - centre)
        for step in self._steps:
            points = points if step in early else step(points, rng, draw)
        return points
