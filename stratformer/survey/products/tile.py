"""A labelled file, as the products read it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import numpy as np

from stratformer.data import ClassMap, Preprocessing
from stratformer.data.fields import scalar_field
from stratformer.data.frames import unit_factors
from stratformer.io import CloudReader, PointCloud

MARGIN = 100.0  # metres; no point further from a file changes its products
_ROLES = {
    "ground": (r"^(ground|terrain|bare.earth)$", (2,)),
    "vegetation": (r"veg|(?<!s)tree|canopy|shrub|bush", (3, 4, 5)),
    "building": (r"building|roof|house", (6,)),
    "noise": (r"noise|outlier", (7, 18)),
}
_NEGATED = r"(^|[^a-z])(non|not?[^a-z])"  # as in "non-building"


def classes_named(classes: ClassMap, role: str) -> list[int]:
    """The classes that play a role: by their names or, for those called "class N", by their ASPRS codes."""
    pattern, codes = _ROLES[role]
    numbered = [f"class {code}" for code in codes]
    named = [name for name in classes.names if re.search(pattern, name, re.I) and not re.search(_NEGATED, name, re.I)]
    return [index for index, name in enumerate(classes.names) if name in named or name in numbered]


class LabelledTile:
    """An open file with the model's classes.

    Attributes:
        metres: per unit of the file's x and y. Without a CRS, that is taken to be the model's unit.
        voxel_size: the model's, in that unit.
    """

    def __init__(
        self, reader: CloudReader, classes: ClassMap, preprocessing: Preprocessing, field: str, objects: Sequence[float]
    ) -> None:
        self._object_scores = np.array(objects)
        self.reader, self.classes, self.preprocessing, self._field = reader, classes, preprocessing, field
        factor = unit_factors(reader, preprocessing.unit or 1.0, preprocessing.scale, str(reader.path))[0]
        self.metres = float(factor * (preprocessing.unit or 1.0))
        self.voxel_size = float(preprocessing.voxel_size / factor)

    def scores(self, chunk: PointCloud, instances: np.ndarray) -> np.ndarray:
        """Each point's share in its object's score. A class's probability says little about an instance."""
        scores: np.ndarray = chunk.fields["pred_score"]
        return np.where(instances >= 0, self._object_scores[instances], scores) if len(self._object_scores) else scores

    def chunks(self, reader: CloudReader | None = None) -> Iterator[tuple[PointCloud, np.ndarray]]:
        """This file's or a neighbour's labelled points without noise, and their class indices (-1: another code)."""
        reader, noise = reader or self.reader, classes_named(self.classes, "noise")
        for chunk in reader.chunks():
            codes, labels = scalar_field(chunk, self._field, str(reader.path)), np.full(len(chunk), -1)
            for index, own in enumerate(self.classes.codes):
                labels[np.isin(codes, own)] = index
            kept = (chunk.fields["pred_label"] != -1) & np.isfinite(chunk.xyz).all(axis=1) & ~np.isin(labels, noise)
            if kept.any():
                yield chunk.select(kept), labels[kept]
