"""Names for the columns of a table: from its header row, from the user, or from what the values show."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from stratformer.errors import InputError
from stratformer.io.records import check_field_count, check_unique
from stratformer.structures.cloud import CHANNELS, field_key

Columns = str | Sequence[str] | None

HOW_TO_NAME = (
    "Name the columns in a first row such as 'x y z intensity' (text files), or with the columns option "
    "(--columns, or columns= in Python)."
)
_AXIS_NAMES = (
    ("x", "easting", "east", "e", "longitude", "lon", "long", "lng"),
    ("y", "northing", "north", "n", "latitude", "lat"),
    ("z", "elevation", "elev", "height", "altitude", "alt", "h"),
)
_UNIT = re.compile(r"\s*(\(.*\)|\[.*\]|[_ /](m|mm|cm|ft))$")
_AXIS_IN_WORD = re.compile(
    r"(?:pos|position|point|points|coord|coordinate|cartesian)[.:]?([xyz])|([xyz])(?:pos|coord|coordinate)"
)


def given_names(columns: Columns) -> list[str] | None:
    if columns is None:
        return None
    names = re.split(r"[\s,;]+", columns.strip()) if isinstance(columns, str) else list(columns)
    check_field_count(len(names))
    check_unique(names)
    if coordinate_names(names) is None:
        raise InputError(f"the columns {' '.join(names)!r} must include x, y and z.")
    return names


def coordinate_names(names: Sequence[str]) -> list[str] | None:
    """Which of the names are x, y and z, as in ``X (m)``, ``pos_x`` or ``Easting``; None unless all three are found."""
    keys = [_axis_key(name) for name in names]
    found = [next((names[keys.index(word)] for word in words if word in keys), "") for words in _AXIS_NAMES]
    return found if all(found) else None


def mentions_axis(names: Sequence[str]) -> bool:
    return any(_axis_key(name) in words for name in names for words in _AXIS_NAMES)


def _axis_key(name: str) -> str:
    key = field_key(_UNIT.sub("", name[:100]))
    match = _AXIS_IN_WORD.fullmatch(key)
    return (match[1] or match[2]) if match else key


def guess_names(columns: Sequence[np.ndarray], path: Path) -> list[str]:
    """x, y, z and what else the values leave no doubt about. The rest are ``column_4`` and so on, with a warning."""
    if len(columns) < 3:
        raise InputError(f"it has {len(columns)} columns, but points need x, y and z.")
    if len(columns) > 3 and counts_rows(columns[0]):
        raise InputError(f"its first column counts 1, 2, 3, ..., so it may be a point number or x. {HOW_TO_NAME}")
    names = ["x", "y", "z", *_known_layout(columns[3:], is_pts=path.suffix.lower() == ".pts")]
    unnamed = [f"column_{index + 1}" for index in range(len(names), len(columns))]
    if unnamed:
        warnings.warn(
            f"{path} does not say what its columns after {' '.join(names)} hold, so they are called "
            f"{', '.join(unnamed)}. {HOW_TO_NAME}",
            stacklevel=2,
        )
    return names + unnamed


def _known_layout(rest: Sequence[np.ndarray], is_pts: bool) -> list[str]:
    if any(column.dtype.kind not in "uif" for column in rest):
        return []
    if is_pts and (len(rest) == 1 or (len(rest) in (4, 7) and _is_colour(rest[1:4]))):
        return ["intensity", *CHANNELS, "nx", "ny", "nz"][: len(rest) if _are_normals(rest[4:]) else min(len(rest), 4)]
    if len(rest) not in (3, 6):
        return []
    names: list[str] = []
    for start in range(0, len(rest), 3):
        triple = rest[start : start + 3]
        found = ("nx", "ny", "nz") if _are_normals(triple) else CHANNELS if _is_colour(triple) else None
        if found is None or found[0] in names:
            break
        names += found
    return names


def counts_rows(column: np.ndarray) -> bool:
    return column.dtype.kind in "uif" and len(column) > 2 and bool((np.diff(column) == 1).all())


def _is_colour(triple: Sequence[np.ndarray]) -> bool:
    """Whole numbers up to 255, or fractions up to 1. Three columns of small codes are not taken for a dark colour."""
    values = np.stack(triple)
    if not len(values[0]) or not (values >= 0).all():
        return False
    if (values == np.round(values)).all():
        return bool(values.max() <= 255 and (values.max(axis=1).min() > 15 or values.max() in (0, 255)))
    return bool(values.max() <= 1)


def _are_normals(triple: Sequence[np.ndarray]) -> bool:
    if len(triple) != 3 or not len(triple[0]):
        return False
    with np.errstate(over="ignore", invalid="ignore"):
        return bool((abs(np.linalg.norm(np.stack(triple), axis=0) - 1) < 0.02).mean() > 0.9)
