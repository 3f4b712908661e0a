"""The one path from a point cloud to a network's input, shared by training, validation, evaluation and prediction."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from stratformer.data.classes import IGNORED, ClassMap, as_codes
from stratformer.data.features.builtin import Feature, describe_fields, scalar_field
from stratformer.data.features.heights import heights_above
from stratformer.data.points import Points
from stratformer.data.samples import Sample
from stratformer.errors import InputError
from stratformer.ops.spatial.voxels import voxel_sample
from stratformer.structures.cloud import PointCloud

_HEIGHT_CELL_VOXELS = 2
_MAX_HEIGHT_RADIUS_VOXELS = 2000  # the ground is estimated on a dense grid, several radii wide
# Scanners round coordinates, so many points lie exactly on grid lines, where the last bit would decide their cell.
# Moving the lines by this fraction of a voxel, and rounding to the next, makes results independent of the origin.
_GRID_SHIFT = 1 / 997
_RESOLUTION = 2.0**-16


@dataclass(frozen=True)
class Preprocessing:
    """Turns clouds, or chunks and tiles of them, into samples: ``select``, then ``add_heights``, then ``voxelise``.

    Attributes:
        voxel_size: The network sees one point per cube of this side, in the data's units.
        features: Names of the input features, in channel order.
        label_field: The field that holds class codes.
        instance_field: The field that holds object ids (negative: none), if any.
        superpoint_field: The field that holds segment ids, if any.
        up_axis: "x", "y" or "z" with an optional minus sign, or a vector. Points are turned so that it becomes z.
        noise_codes: Points with these values in a ``classification`` field are left out, like withheld ones.
    """

    voxel_size: float
    features: tuple[str, ...] = ("constant",)
    label_field: str = "label"
    instance_field: str | None = None
    superpoint_field: str | None = None
    up_axis: str | tuple[float, ...] = "z"
    noise_codes: tuple[int, ...] = (7, 18)

    def __post_init__(self) -> None:
        if not isinstance(self.voxel_size, (int, float)) or not 0 < self.voxel_size < math.inf:
            raise InputError(f"data.voxel_size must be a positive length, not {self.voxel_size!r}.")
        if not isinstance(self.features, (list, tuple)) or not self.features:
            raise InputError(f"data.features must be a list such as [colour] or [constant], not {self.features!r}.")
        for setting in ("label_field", "instance_field", "superpoint_field"):
            name = getattr(self, setting)
            if not isinstance(name, str) and (name is not None or setting == "label_field"):
                raise InputError(f"data.{setting} must be the name of a field, not {name!r}.")
        object.__setattr__(self, "features", tuple(self.features))
        object.__setattr__(self, "noise_codes", as_codes(self.noise_codes, "data.noise_codes"))
        if isinstance(self.up_axis, list):
            object.__setattr__(self, "up_axis", tuple(self.up_axis))
        _ = self.rotation  # raises on a bad setting
        for name, feature in zip(self.features, self._features, strict=True):
            if feature.surface and feature.surface.radius > _MAX_HEIGHT_RADIUS_VOXELS * self.voxel_size:
                raise InputError(
                    f"The feature {name} reaches over more than {_MAX_HEIGHT_RADIUS_VOXELS} voxels of "
                    f"{self.voxel_size:g}. Give its radius and data.voxel_size in the same unit, that of the files."
                )

    @classmethod
    def from_dict(cls, description: Mapping[str, Any]) -> Preprocessing:
        return cls(**description)

    def to_dict(self) -> dict[str, Any]:
        return {key: list(value) if isinstance(value, tuple) else value for key, value in asdict(self).items()}

    @cached_property
    def _features(self) -> list[Feature]:
        return [Feature.parse(name) for name in self.features]

    @cached_property
    def rotation(self) -> np.ndarray | None:
        """The matrix R for which ``xyz @ R.T`` has z up, or None if z is up already."""
        return _rotation_to_z(self.up_axis)

    @property
    def in_channels(self) -> int:
        return sum(feature.channels for feature in self._features)

    @property
    def halo(self) -> float:
        """How far along x and y another point can affect a point's height features, in the data's units."""
        cell = _HEIGHT_CELL_VOXELS * self.voxel_size
        return max(((f.surface.reach(cell) + 1) * cell for f in self._features if f.surface), default=0.0)

    @property
    def stored_features(self) -> dict[str, Feature]:
        """The features that ``select`` reads from a file, by attribute name."""
        return {f.attribute: f for f in self._features if f.attribute and not f.surface}

    def select(self, cloud: PointCloud, source: str, classes: ClassMap | None = None, first_row: int = 0) -> Points:
        """Returns the usable points of a cloud or of a chunk that starts at ``first_row``.

        Rows that are non-finite, withheld or noise are left out. Labels and instances are read if ``classes`` is
        given. Errors name ``source``.
        """
        attributes = {name: feature.read(cloud, source) for name, feature in self.stored_features.items()}
        rows = np.arange(first_row, first_row + len(cloud.xyz))
        points = Points(cloud.xyz, attributes, rows, **self.annotations(cloud, source, classes))
        usable = self._usable(cloud, points, source)
        if not usable.all():
            points = points.take(usable)
        return points if self.rotation is None else replace(points, xyz=points.xyz @ self.rotation.T)

    def annotations(self, cloud: PointCloud, source: str, classes: ClassMap | None) -> dict[str, np.ndarray]:
        """Returns those of "labels", "instances" and "superpoints" that apply, each int64 [N] for all rows."""
        found = {}
        if self.superpoint_field is not None:
            found["superpoints"] = as_ids(self._annotation("superpoint_field", cloud, source), source, "superpoint")
        if classes is None:
            return found
        labels = found["labels"] = _labels(self._annotation("label_field", cloud, source), cloud.xyz, classes, source)
        if self.instance_field is not None:
            ids = as_ids(self._annotation("instance_field", cloud, source), source, "instance")
            # Many data sets number their objects per class, so an object is a pair of id and class.
            found["instances"] = np.where(np.isin(labels, classes.things) & (ids >= 0), ids * len(classes) + labels, -1)
        return found

    def add_heights(self, points: Points, anchor: np.ndarray) -> Points:
        """Adds the height features. They are right for points that have all others within ``halo`` around them.

        ``anchor`` [3] fixes the grid. Pass the same one, the scene's minimum, for all parts of a scene.
        """
        surfaces = {feature.name: feature.surface for feature in self._features if feature.surface}
        if not surfaces:
            return points
        xyz = points.xyz - self._grid_origin(anchor)
        xyz[:, 2] = self._rounded(points.xyz[:, 2] - anchor[2])
        heights = heights_above(xyz, list(surfaces.values()), _HEIGHT_CELL_VOXELS * self.voxel_size)
        added = {name: heights[:, [column]] for column, name in enumerate(surfaces)}
        return replace(points, attributes=points.attributes | added)

    def sample_voxels(
        self, points: Points, anchor: np.ndarray, pick: int | np.random.Generator = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the row that stands for each voxel, int64 [V], and the voxel of each point, int64 [n].

        A voxel is represented by its ``pick``-th point (counting round), or by a random one given a generator.
        """
        priority = pick.random(len(points)) if isinstance(pick, np.random.Generator) else None
        rows, voxel_of_point = voxel_sample(points.xyz, self.voxel_size, self._grid_origin(anchor), priority)
        if not isinstance(pick, np.random.Generator) and pick:
            counts = np.bincount(voxel_of_point)
            rows = np.argsort(voxel_of_point, kind="stable")[np.cumsum(counts) - counts + pick % counts]
        return rows, voxel_of_point

    def columns(self, xyz: np.ndarray, anchor: np.ndarray) -> np.ndarray:
        """Returns float64 [n, 2], the whole-numbered x and y of each point's voxel."""
        return np.floor((xyz[:, :2] - self._grid_origin(anchor)[:2]) / self.voxel_size)

    def to_sample(self, voxels: Points, name: str = "") -> Sample:
        """Returns the network's input for a crop or tile that holds one point per voxel, and at least one."""
        origin, _ = voxels.bounds()
        xyz = self._rounded(voxels.xyz - origin).astype(np.float32)
        columns = [feature.encode(voxels, xyz, self.voxel_size) for feature in self._features]
        instances = None if voxels.instances is None else _renumbered(voxels.instances)
        superpoints = None if voxels.superpoints is None else np.unique(voxels.superpoints, return_inverse=True)[1]
        features = np.concatenate(columns, axis=1, dtype=np.float32)
        return Sample(xyz, features, voxels.labels, instances, superpoints, name, origin)

    def voxelise(self, points: Points, anchor: np.ndarray, pick: int = 0) -> tuple[Sample, np.ndarray]:
        """``sample_voxels`` and ``to_sample`` in one. Returns the sample and each point's row in it."""
        rows, voxel_of_point = self.sample_voxels(points, anchor, pick)
        return self.to_sample(points.take(rows)), voxel_of_point

    def _grid_origin(self, anchor: np.ndarray) -> np.ndarray:
        return anchor - _GRID_SHIFT * self.voxel_size

    def _rounded(self, lengths: np.ndarray) -> np.ndarray:
        step = _RESOLUTION * self.voxel_size
        return np.rint(lengths / step) * step

    def _usable(self, cloud: PointCloud, points: Points, source: str) -> np.ndarray:
        usable = np.ones(len(points), dtype=bool)
        for values in (points.xyz, *points.attributes.values()):
            for column in values.T:
                usable &= np.isfinite(column)
        if "withheld" in cloud.fields:
            usable &= scalar_field(cloud, "withheld", source) == 0
        if self.noise_codes and "classification" in cloud.fields:
            usable &= ~np.isin(scalar_field(cloud, "classification", source), self.noise_codes)
        return usable

    def _annotation(self, setting: str, cloud: PointCloud, source: str) -> np.ndarray:
        name = getattr(self, setting)
        if name not in cloud.fields:
            raise InputError(
                f"{source} has no {setting.replace('_', ' ')} '{name}': {describe_fields(cloud)}. "
                f"Name the right one with data.{setting}."
            )
        return scalar_field(cloud, name, source)


def _labels(codes: np.ndarray, xyz: np.ndarray, classes: ClassMap, source: str) -> np.ndarray:
    """Encodes the codes. Rows without a position, such as a depth image's empty pixels, may hold any filler."""
    if np.isfinite(xyz).all():
        return classes.encode(codes, source)
    meant = np.isfinite(xyz).all(axis=1) | np.isin(codes, [code for own in classes.codes for code in own])
    labels = np.full(len(codes), IGNORED, dtype=np.int64)
    labels[meant] = classes.encode(codes[meant], source)
    return labels


def as_ids(values: np.ndarray, source: str, what: str) -> np.ndarray:
    """Casts ids to int64. Some programs store them as floats, with NaN or the largest float for none."""
    if values.dtype.kind == "f":
        values = np.where(np.abs(values) < np.float64(2**63), values, IGNORED)
        if (fractional := values != np.rint(values)).any():
            raise InputError(
                f"{source}: {what} ids must be whole numbers, but one is {values[fractional][0]}. "
                f"Check data.{what}_field."
            )
    return values.astype(np.int64)


def _renumbered(instances: np.ndarray) -> np.ndarray:
    renumbered = np.full_like(instances, -1)
    renumbered[instances >= 0] = np.unique(instances[instances >= 0], return_inverse=True)[1]
    return renumbered


def _rotation_to_z(up_axis: Any) -> np.ndarray | None:
    named = {sign + name: np.eye(3)[axis] * int(sign + "1") for axis, name in enumerate("xyz") for sign in ("", "-")}
    try:
        up = named[up_axis] if isinstance(up_axis, str) else np.array(up_axis, dtype=np.float64).reshape(3)
    except (KeyError, TypeError, ValueError):
        up = np.zeros(3)
    if not 0 < np.linalg.norm(up) < math.inf:
        raise InputError(f"data.up_axis must be x, y, z, -x, -y, -z or a vector like [0, -1, -1], not {up_axis!r}.")
    sideways = math.hypot(up[0], up[1])
    if sideways == 0 and up[2] > 0:
        return None
    hinge = np.array([up[1], -up[0], 0]) / sideways if sideways else np.array([1.0, 0, 0])
    matrix = Rotation.from_rotvec(hinge * math.atan2(sideways, up[2])).as_matrix()
    return np.rint(matrix) if isinstance(up_axis, str) else matrix
