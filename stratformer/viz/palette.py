"""The colours of classes and objects, which all pages share."""

from __future__ import annotations

import colorsys

GREY = "#596273"
# By code, so that the ASPRS classes look as surveyors expect: 2 ground, 3 to 5 vegetation, 6 building, 9 water.
_PALETTE = (
    *("#8fb3dd", "#b488e0", "#d2b48a", "#b5d65a", "#3fc1c0", "#58b368"),
    *("#e4604e", "#f08fb8", "#a5714d", "#5873d8", "#f2d24b", "#f2913d"),
)
_GOLDEN_RATIO = 0.6180339887


def class_colour(code: int) -> str:
    """The ``#rrggbb`` of the class with this output code, or of the object with this number."""
    if code < len(_PALETTE):
        return _PALETTE[code] if code >= 0 else GREY
    colour = colorsys.hsv_to_rgb(code * _GOLDEN_RATIO % 1, 0.45 + 0.15 * (code % 3), 0.95 - 0.15 * (code % 2))
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in colour)
