"""The input features that a model can be given, by name."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from stratformer.data.features.heights import Surface
from stratformer.data.features.local_shape import fit_planes
from stratformer.data.points import Points
from stratformer.errors import InputError
from stratformer.structures.cloud import PointCloud

_CHANNELS = {"constant": 1, "xyz": 3, "colour": 3, "signed_colour": 3, "normals": 3, "intensity": 1, "returns": 3}
_CHOICES = ", ".join([*_CHANNELS, "height:RADIUS", "relief:RADIUS", "shape:NEIGHBOURS", "field:NAME"])
_NORMAL_NEIGHBOURS = 12


@dataclass(frozen=True)
class Feature:
    """One entry of the feature list, such as "colour" or "height:5".

    Attributes:
        name: The entry as written.
        kind: The part before the colon.
        attribute: The key under which ``Points`` carries its values, or None if it follows from the voxels alone.
        surface: The ground estimate of a height feature.
        neighbours: The number of voxels that a shape feature describes.
    """

    name: str
    kind: str
    attribute: str | None = None
    surface: Surface | None = None
    neighbours: int = 0

    @classmethod
    def parse(cls, name: str) -> Feature:
        kind, _, argument = str(name).partition(":")
        if kind in ("height", "relief") and argument:
            return cls(name, kind, name, Surface(_radius(name, argument), follows_slope=kind == "relief"))
        if kind == "shape" and argument:
            if not argument.isdecimal() or int(argument) < 4:
                raise InputError(f"The feature {name!r} needs a number of neighbours of at least 4, as in 'shape:12'.")
            return cls(name, kind, neighbours=int(argument))
        if kind == "field" and argument:
            return cls(name, kind, name)
        if kind not in _CHANNELS or argument:
            raise InputError(f"Unknown feature {name!r} in data.features. Choose from {_CHOICES}.")
        stored = {"colour": "colour", "signed_colour": "colour", "intensity": "intensity", "returns": "returns"}
        return cls(name, kind, stored.get(kind))

    @property
    def channels(self) -> int:
        return 4 if self.kind == "shape" else _CHANNELS.get(self.kind, 1)

    def read(self, cloud: PointCloud, source: str) -> np.ndarray:
        """Returns float32 [N, channels] for a feature that is stored in the file."""
        if self.attribute == "colour":
            if not cloud.has_colour:
                raise self._missing("colour (red, green and blue)", cloud, source)
            values = cloud.colour()
        elif self.kind == "returns":
            number, count = (self._field(name, cloud, source) for name in ("return_number", "number_of_returns"))
            values = np.stack([number <= 1, number >= count, 1 / np.maximum(count, 1)], axis=1)
        else:
            values = self._field(self.name.removeprefix("field:"), cloud, source)[:, None]
        return values.astype(np.float32, copy=False)

    def encode(self, voxels: Points, xyz: np.ndarray, voxel_size: float) -> np.ndarray:
        """Returns the network's input [n, channels] for voxels whose shifted float32 coordinates are ``xyz``."""
        if self.attribute is None:
            if self.kind == "normals":
                return fit_planes(xyz, _NORMAL_NEIGHBOURS).normals
            if self.kind == "shape":
                return _shape(xyz, self.neighbours, voxel_size)
            return xyz if self.kind == "xyz" else np.ones((len(xyz), 1), dtype=np.float32)
        values = voxels.attributes[self.attribute]
        if self.surface is not None:
            # Linear near the ground, where a fraction of a voxel decides; logarithmic above, where only scale does.
            return np.arcsinh(values * (4 / voxel_size)) / 2
        if self.kind == "intensity":
            return _standardised(values)
        return values * 2 - 1 if self.kind == "signed_colour" else values

    def _field(self, name: str, cloud: PointCloud, source: str) -> np.ndarray:
        if name not in cloud.fields:
            raise self._missing(f"the field '{name}'", cloud, source)
        return scalar_field(cloud, name, source).astype(np.float32)

    def _missing(self, what: str, cloud: PointCloud, source: str) -> InputError:
        return InputError(
            f"{source}: the feature '{self.name}' needs {what}, but {describe_fields(cloud)}. "
            f"Export the file with it, or use a model trained without '{self.name}' in data.features."
        )


def scalar_field(cloud: PointCloud, name: str, source: str) -> np.ndarray:
    """Returns a field as [N], refusing one that has several values per point or is not numeric."""
    values = np.asarray(cloud.fields[name])
    if values.size != len(cloud.xyz) or values.dtype.kind not in "biuf":
        raise InputError(
            f"{source}: the field '{name}' must hold one number per point, but is {values.dtype} {list(values.shape)}."
        )
    return values.reshape(-1)


def describe_fields(cloud: PointCloud) -> str:
    """Says what a cloud has, for messages about what it lacks."""
    return f"its fields are {', '.join(cloud.fields)}" if len(cloud.fields) else "it has only coordinates"


def _radius(name: str, text: str) -> float:
    try:
        radius = float(text)
    except ValueError:
        radius = math.nan
    if not 0 < radius < math.inf:
        raise InputError(f"The feature {name!r} needs a positive radius in the data's units, as in 'height:5'.")
    return radius


def _standardised(values: np.ndarray) -> np.ndarray:
    """Removes the sensor's scale and offset by quantiles, which a few bright returns do not move."""
    low, middle, high = np.quantile(values, [0.1, 0.5, 0.9])
    spread = high - low or np.ptp(values) or 1.0
    return ((values - middle) * (2 / spread)).clip(-4, 4)


def _shape(xyz: np.ndarray, neighbours: int, voxel_size: float) -> np.ndarray:
    """Roughness, flatness, steepness and the point's own offset, on scales that resolve a small part of a voxel."""
    planes = fit_planes(xyz, neighbours)
    flatness = 1 - 4 * planes.thickness / np.maximum(planes.spread, 1e-3 * voxel_size)
    roughness, offset = np.arcsinh(np.stack([planes.thickness, planes.offsets]) * (16 / voxel_size))
    return np.stack([roughness - 1.5, flatness * 1.5, planes.normals[:, 2] * 3 - 2, offset / 2], axis=1)
