"""The one path from a point cloud to a network's input, shared by training, validation, evaluation and prediction."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import field, fields, replace
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from stratformer.data.classes import ClassMap, Codes
from stratformer.data.features.base import Feature, Lookup, build_feature, without_paths
from stratformer.data.fields import describe_fields, scalar_field, whole_numbers
from stratformer.data.frames import METRES_PER_UNIT, rotation_to_z, unit_factors
from stratformer.data.points import Points
from stratformer.data.samples import Sample
from stratformer.data.soundness import SceneCheck
from stratformer.data.voxels import choose_points
from stratformer.errors import InputError
from stratformer.settings import Positive, require, settings
from stratformer.slots import plain
from stratformer.structures.cloud import PointCloud

# Scanners round coordinates, so many points lie exactly on grid lines, where the last bit would decide their cell.
# Moving the lines by this fraction of a voxel, and rounding to the next, makes results independent of the origin.
_GRID_SHIFT = 1 / 997
_RESOLUTION = 2.0**-16


@settings("data")
class Preprocessing:
    """Turns clouds, or chunks and tiles of them, into samples: `read` or `select`, `add_heights`, then `voxelise`.

    Attributes:
        voxel_size: The network sees one point per cube of this side, in `unit`.
        features: The input features, in channel order.
        label_field: The field that holds class codes.
        instance_field: The field that holds object ids (negative: none), if any.
        superpoint_field: The field that holds segment ids, if any.
        up_axis: "x", "y" or "z" with an optional minus sign, or a vector. Points are turned so that it becomes z.
        noise_codes: Points with these values in a `classification` field are left out, like withheld ones.
        unit: The training data's unit in metres, to which a cloud with a CRS is converted. None is taken for 1.
        voxel_point: Which point stands for a voxel outside training. "central" does not depend on the rows' order.
        scale: Multiplies coordinates, whatever their CRS says. It is not stored.
        weights: Those of the features, each name beginning with its feature's position.
    """

    voxel_size: Positive
    features: Annotated[tuple[str | dict[str, Any], ...], Field(min_length=1)] = ("constant",)
    label_field: str = "label"
    instance_field: str | None = None
    superpoint_field: str | None = None
    up_axis: str | tuple[float, float, float] = "z"
    noise_codes: Codes = (7, 18)
    unit: Annotated[Positive | None, BeforeValidator(lambda unit: METRES_PER_UNIT.get(str(unit), unit))] = None
    voxel_point: Literal["first", "central"] = "first"
    scale: Positive | None = None
    weights: dict[str, Any] | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        _ = self.rotation, self.halo  # These raise on a bad setting.
        for feature in (feature for feature in self.parts if feature.needs_metres):
            remedy = "Set data.unit=m, and give all lengths in metres: files with a CRS are converted."
            require(self.unit in (None, 1), f"The feature {feature.key} works only in metres. {remedy}")

    @classmethod
    def from_dict(cls, description: Mapping[str, Any]) -> Preprocessing:
        return cls(**description)

    def to_dict(self) -> dict[str, Any]:
        """Plain values, but for the tensors in "weights", if a feature has any."""
        stored = {setting.name: plain(getattr(self, setting.name)) for setting in fields(self)[:-2]}
        stored["features"] = list(map(without_paths, self.features, self.parts))
        states = enumerate(feature.state_dict() for feature in self.parts)
        weights = {f"{position}.{name}": tensor for position, state in states for name, tensor in state.items()}
        return stored | ({"weights": weights} if weights else {})

    @cached_property
    def parts(self) -> list[Feature]:
        """The features, built."""
        parts: list[Any] = [build_feature(description) for description in self.features]
        for position, feature in enumerate(parts):
            named = ((name.partition("."), tensor) for name, tensor in (self.weights or {}).items())
            if state := {name: tensor for (owner, _, name), tensor in named if owner == str(position)}:
                feature.load_state_dict(state)
        return parts

    @cached_property
    def rotation(self) -> np.ndarray | None:
        """The matrix R for which `xyz @ R.T` has z up, or None if z is up already."""
        return rotation_to_z(self.up_axis)

    @property
    def in_channels(self) -> int:
        return sum(feature.channels for feature in self.parts)

    @property
    def required_fields(self) -> list[str]:
        """What a file must hold besides coordinates, to be labelled."""
        names = [name for feature in self.parts for name in feature.fields]
        return list(dict.fromkeys(filter(None, [*names, self.superpoint_field])))

    @cached_property
    def halo(self) -> float:
        """How far along x and y another point can change what `add_heights` measures."""
        return max((feature.reach(self.voxel_size) for feature in self._having("measure")), default=0.0)

    @property
    def context(self) -> float:
        """How far along x and y another scene can change the result of `fit`."""
        return max((feature.reach(self.voxel_size) for feature in self._having("fit")), default=0.0)

    @cached_property
    def stored_features(self) -> dict[str, Feature]:
        """The features that `select` reads from a file, by attribute name."""
        return {feature.stored: feature for feature in self.parts if feature.stored}

    def read(
        self,
        chunks: Iterable[PointCloud],
        source: str,
        classes: ClassMap | None = None,
        upright_like: Mapping[str, Any] | None = None,
    ) -> Iterator[tuple[Points, PointCloud]]:
        """Yields each chunk with its usable points, and at the end refuses a scene that would give nonsense.

        Args:
            upright_like: the training data's statistics, beside which the scene must not lie on its side.
        """
        rows, check = 0, SceneCheck(self, source)
        for chunk in chunks:
            points = self.select(chunk, source, classes, rows)
            rows += len(chunk)
            check.add(points, chunk)
            yield points, chunk
        check.conclude(upright_like)

    def select(self, cloud: PointCloud, source: str, classes: ClassMap | None = None, first_row: int = 0) -> Points:
        """Returns the usable points, in the model's frame, of a cloud or of a chunk that starts at `first_row`.

        Rows that are non-finite, withheld or noise, or have no value for a feature, are left out. Labels and
        instances are read if `classes` is given. Errors name `source`.
        """
        attributes = {name: _table(part.read(cloud, source)) for name, part in self.stored_features.items()}
        rows = np.arange(first_row, first_row + len(cloud.xyz))
        points = Points(cloud.xyz, attributes, rows, **self.annotations(cloud, source, classes))
        usable = self._usable(cloud, points, source)
        if not usable.all():
            points = points.take(usable)
        matrix = self.frame(cloud, source)
        return points if matrix is None else points.mapped(matrix)

    def frame(self, cloud: Any, source: str) -> np.ndarray | None:
        """The matrix M for which `xyz @ M.T` of a cloud or reader is in the model's frame; None if it is already."""
        factors = unit_factors(cloud, self.unit or 1.0, self.scale, source)
        if (factors == 1).all():
            return self.rotation
        if self.unit is None and self.scale is None and factors[0] != 1:
            warnings.warn(
                f"{source} is converted to metres, which the model is taken to use: its training data had no known "
                "unit. If they had this file's, pass `--scale 1` (predict) or set data.unit.",
                stacklevel=1,
            )
        return np.diag(factors) if self.rotation is None else self.rotation * factors

    def annotations(self, cloud: PointCloud, source: str, classes: ClassMap | None) -> dict[str, np.ndarray]:
        """Returns those of "labels", "instances" and "superpoints" that apply, each int64 [N] for all rows."""
        found = {}
        if self.superpoint_field is not None:
            found["superpoints"] = whole_numbers(cloud, self._named("superpoint_field", cloud, source), source)
        if classes is None:
            return found
        labels = found["labels"] = classes.read(cloud, self._named("label_field", cloud, source), source)
        if self.instance_field is not None:
            ids = whole_numbers(cloud, self._named("instance_field", cloud, source), source)
            # Many data sets number their objects per class, so an object is a pair of id and class.
            found["instances"] = np.where(np.isin(labels, classes.things) & (ids >= 0), ids * len(classes) + labels, -1)
        return found

    def fit(self, pieces: Callable[[], Iterable[np.ndarray]], anchor: np.ndarray) -> dict[str, Lookup]:
        """Shows a whole scene to the features that need it: `pieces()` of its xyz, whose minimum is `anchor`."""
        return {feature.key: feature.fit(pieces(), anchor) for feature in self._having("fit")}

    def add_fitted(self, points: Points, lookups: Mapping[str, Lookup]) -> Points:
        fitted = {key: _table(lookup(points.xyz)) for key, lookup in lookups.items()}
        return replace(points, attributes=points.attributes | fitted)

    def add_heights(self, points: Points, anchor: np.ndarray, lookups: Mapping[str, Lookup] | None = None) -> Points:
        """Adds the features that look around. They are right for points that have all others within `halo`.

        Args:
            anchor: [3], fixes the grid. Pass the same one, the scene's minimum, for all parts of a scene.
            lookups: from `fit`. By default the points are the whole scene, unless they carry the results already.
        """
        if any(feature.key not in points.attributes for feature in self._having("fit")):
            points = self.add_fitted(points, lookups or self.fit(lambda: [points.xyz], anchor))
        attributes = dict(points.attributes)
        if measuring := self._having("measure"):
            xyz = points.xyz - self._grid_origin(anchor)
            xyz[:, 2] = self._rounded(points.xyz[:, 2] - anchor[2])
            for kind in dict.fromkeys(map(_measurer, measuring)):
                alike = [feature for feature in measuring if _measurer(feature) is kind]
                results = alike[0].measure_together(alike, Points(xyz, attributes), self.voxel_size)
                attributes |= {feature.key: _table(values) for feature, values in zip(alike, results, strict=True)}
        return replace(points, attributes=attributes)

    def sample_voxels(
        self, points: Points, anchor: np.ndarray, pick: int | np.random.Generator = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the row that stands for each voxel, int64 [V], and the voxel of each point, int64 [n].

        A voxel is represented by its `pick`-th point (counting round), or by a random one given a generator.
        """
        layered = [
            (part, points.attributes[part.key]) for part in self._having("strata") if part.key in points.attributes
        ]
        position = (points.xyz - self._grid_origin(anchor)) / self.voxel_size
        return choose_points(position, layered, self.voxel_point == "central", pick)

    def columns(self, xyz: np.ndarray, anchor: np.ndarray) -> np.ndarray:
        """Returns float64 [n, 2], the whole-numbered x and y of each point's voxel."""
        return np.floor((xyz[:, :2] - self._grid_origin(anchor)[:2]) / self.voxel_size)

    def to_sample(self, voxels: Points, name: str = "", anchor: np.ndarray | None = None) -> Sample:
        """Returns the network's input for a crop or tile that holds one point per voxel, and at least one."""
        origin, _ = voxels.bounds()
        xyz = self._rounded(voxels.xyz - origin).astype(np.float32)
        columns = []
        for feature in self.parts:
            values = voxels.attributes.get(feature.key, voxels.attributes.get(feature.stored or "", xyz[:, :0]))
            columns.append(column := _table(feature.encode(values, xyz, self.voxel_size)))
            wanted = (len(xyz), feature.channels)
            require(column.shape == wanted, f"The feature {feature.key} gave {column.shape} values, not {wanted}.")
        instances = None if voxels.instances is None else _renumbered(voxels.instances)
        superpoints = None if voxels.superpoints is None else np.unique(voxels.superpoints, return_inverse=True)[1]
        sample = Sample(xyz, np.concatenate(columns, axis=1), voxels.labels, instances, superpoints, name)
        if anchor is not None:
            sample.grid_offset = (origin - self._grid_origin(anchor)) % self.voxel_size
        return sample

    def voxelise(self, points: Points, anchor: np.ndarray, pick: int = 0) -> tuple[Sample, np.ndarray]:
        """`sample_voxels` and `to_sample` in one. Returns the sample and each point's row in it."""
        rows, voxel_of_point = self.sample_voxels(points, anchor, pick)
        return self.to_sample(points.take(rows), anchor=anchor), voxel_of_point

    def _having(self, step: str) -> list[Feature]:
        return [feature for feature in self.parts if feature.has(step)]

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

    def _named(self, setting: str, cloud: PointCloud, source: str) -> str:
        name: str = getattr(self, setting)
        if name not in cloud.fields:
            raise InputError(
                f"{source} has no {setting.replace('_', ' ')} '{name}': {describe_fields(cloud)}. "
                f"Name the right one with data.{setting}."
            )
        return name


def _measurer(feature: Feature) -> object:
    return inspect.getattr_static(feature, "measure_together")


def _table(values: np.ndarray) -> np.ndarray:
    values = np.asarray(values, dtype=np.float32)
    return values[:, None] if values.ndim == 1 else values


def _renumbered(instances: np.ndarray) -> np.ndarray:
    renumbered = np.full_like(instances, -1)
    renumbered[instances >= 0] = np.unique(instances[instances >= 0], return_inverse=True)[1]
    return renumbered
