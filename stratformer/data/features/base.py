"""The feature slot: what the network is told about each point."""

import hashlib
import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from stratformer.data.content import code_hash
from stratformer.data.points import Points
from stratformer.settings import require
from stratformer.slots import KIND, Slot, plain
from stratformer.structures.cloud import PointCloud

Description = str | Mapping[str, Any]
Lookup = Callable[[np.ndarray], np.ndarray]

FEATURES = Slot(
    "data.features",
    {
        "constant": "stratformer.data.features.geometric:Constant",
        "xyz": "stratformer.data.features.geometric:Coordinates",
        "normals": "stratformer.data.features.geometric:Normals",
        "surface_normals": "stratformer.data.features.geometric:SurfaceNormals",
        "shape": "stratformer.data.features.geometric:Shape",
        "colour": "stratformer.data.features.stored:Colour",
        "signed_colour": "stratformer.data.features.stored:SignedColour",
        "intensity": "stratformer.data.features.stored:Intensity",
        "returns": "stratformer.data.features.stored:Returns",
        "field": "stratformer.data.features.stored:Field",
        "height": "stratformer.data.features.heights:Height",
        "relief": "stratformer.data.features.heights:Relief",
        "terrain": "stratformer.data.features.terrain:Terrain",
        "patch": "stratformer.data.features.patch:Patch",
    },
)


class Feature:
    """Some channels of the network's input. Override any of `read`, `fit`, `measure` and `encode`, which run in turn.

    Attributes:
        channels: how many `encode` returns.
        lengths: the settings that are lengths, which follow the unit when a recipe is scaled.
        paths: the settings that name files. No checkpoint stores them, so what is loaded belongs in `state_dict`.
        needs_metres: it has lengths built in, and works in no other unit.
        coarse_strata: those of its `strata` whose voxels are twice as large, such as the bare ground.
        stored: the name under which `Points.attributes` carries what `read` returns; None if nothing is read.
        fields: those that a file must have.
        key: the name under which `Points.attributes` carries the results of `fit` and `measure`.
    """

    channels: ClassVar[int] = 1
    lengths: ClassVar[tuple[str, ...]] = ()
    paths: ClassVar[tuple[str, ...]] = ()
    needs_metres: ClassVar[bool] = False
    coarse_strata: ClassVar[tuple[int, ...]] = ()
    if TYPE_CHECKING:
        key: str

    @property
    def stored(self) -> str | None:
        return self.key if self.has("read") else None

    @property
    def fields(self) -> tuple[str, ...]:
        return ()

    def has(self, step: str) -> bool:
        return getattr(type(self), step) is not getattr(Feature, step)

    def read(self, cloud: PointCloud, source: str) -> np.ndarray:
        """Returns [N, k] from a chunk of the file `source`. Rows with NaN are left out."""
        raise NotImplementedError

    def fit(self, pieces: Iterable[np.ndarray], anchor: np.ndarray) -> Lookup:
        """Sees a whole scene once, as pieces of xyz from the minimum `anchor`, and returns xyz -> [n, k].

        In training this comes before augmentation, and the result is kept in the prepared copy.
        """
        raise NotImplementedError

    def measure(self, points: Points, voxel_size: float) -> np.ndarray:
        """Returns [n, k] for all points of a crop or tile and those within `reach` of it, after augmentation."""
        raise NotImplementedError

    @classmethod
    def measure_together(cls, features: Sequence[Any], points: Points, voxel_size: float) -> Sequence[np.ndarray]:
        """`measure` for several features of one class, which may share work."""
        return [feature.measure(points, voxel_size) for feature in features]

    def reach(self, voxel_size: float) -> float:
        """How far along x and y another point can change the result of `fit` or `measure`."""
        return 0.0

    def strata(self, values: np.ndarray) -> np.ndarray:
        """Returns [n] numbers from 0 to 7 for the points' values. Points of different strata never share a voxel."""
        raise NotImplementedError

    def encode(self, values: np.ndarray, xyz: np.ndarray, voxel_size: float) -> np.ndarray:
        """Returns [voxels, channels]. `values` come from the last step above, and float32 `xyz` starts at 0."""
        return values

    def state_dict(self) -> Mapping[str, Any]:
        """The tensors that a checkpoint keeps. A feature that has some also has `load_state_dict`."""
        return {}

    def identity(self) -> Any:
        """What decides the results of `read` and `fit`. Scenes are prepared anew when it changes."""
        weights = hashlib.sha256()
        for tensor in self.state_dict().values():
            weights.update(tensor.detach().cpu().float().numpy().tobytes())
        return [self.key, code_hash(type(self)), weights.hexdigest()]


def spelled_out(description: Description) -> dict[str, Any]:
    """Expands the short form "height:5", whose argument is the feature's first setting."""
    if not isinstance(description, str):
        return dict(description)
    kind, _, argument = description.partition(":")
    settings = list(inspect.signature(FEATURES.locate({KIND: kind})).parameters)
    require(bool(settings) or not argument, f"data.features: '{kind}' takes no argument, as '{description}' has.")
    return {KIND: kind, **({settings[0]: argument} if argument else {})}


def build_feature(description: Description) -> Feature:
    feature = FEATURES.build(spelled_out(description))
    require(isinstance(feature, Feature), f"data.features: {description} is no subclass of stratformer.data.Feature.")
    stored = without_paths(description, feature)
    object.__setattr__(feature, "key", stored if isinstance(stored, str) else json.dumps(stored, sort_keys=True))
    return feature


def without_paths(description: Description, feature: Feature) -> Any:
    settings = spelled_out(description)
    if settings.keys().isdisjoint(feature.paths):
        return plain(description)
    kept = {name: plain(value) for name, value in settings.items() if name not in feature.paths}
    return kept[KIND] if list(kept) == [KIND] else kept
