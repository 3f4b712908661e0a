"""What shows only in a whole scene, and would make a model's labels nonsense."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from stratformer.data.features.stored import lacking
from stratformer.data.frames import Glimpse, find_side, is_flat, require_map_coordinates
from stratformer.data.points import Points
from stratformer.structures.cloud import PointCloud

if TYPE_CHECKING:
    from stratformer.data.preprocessing import Preprocessing

_FEWEST_POINTS = 10  # fewer may be blank by chance


class SceneCheck:
    """Is shown each chunk with its usable points, and then concludes."""

    def __init__(self, preprocessing: Preprocessing, source: str) -> None:
        self._preprocessing, self._source = preprocessing, source
        self._rows, self._usable, self._glimpse = 0, 0, Glimpse()
        self._missing = {name: feature for name, feature in preprocessing.stored_features.items() if feature.fields}
        # LAS has these two whether or not anything filled them in.
        self._zero = {name: feature for name, feature in self._missing.items() if name in ("colour", "intensity")}

    def add(self, points: Points, chunk: PointCloud) -> None:
        self._rows, self._usable = self._rows + len(chunk), self._usable + len(points)
        self._glimpse.add(points.xyz)
        self._zero = {name: feature for name, feature in self._zero.items() if not points.attributes[name].any()}
        self._missing = {
            name: feature
            for name, feature in self._missing.items()
            if not len(points) and np.isnan(feature.read(chunk, self._source)).all()
        }

    def conclude(self, upright_like: Mapping[str, Any] | None) -> None:
        for state, features, count in (("missing", self._missing, self._rows), ("zero", self._zero, self._usable)):
            if features and count >= _FEWEST_POINTS:
                name, feature = next(iter(features.items()))
                raise lacking(feature, name, f"here it is {state} at every point", self._source)
        require_map_coordinates(self._glimpse.xyz / (self._preprocessing.scale or 1), self._source)
        usual = upright_like and upright_like.get("extent")
        if usual and is_flat(usual) and (side := find_side(self._glimpse.xyz)) and side.is_plain(usual):
            raise side.refusal(self._source, self._preprocessing.rotation)
