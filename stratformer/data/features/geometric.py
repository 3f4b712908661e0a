"""Features that follow from the voxels of a crop or tile."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from stratformer.data.features.base import Feature
from stratformer.data.features.local_shape import fit_planes
from stratformer.data.fields import scalar_field
from stratformer.data.points import NORMALS, POSITION
from stratformer.settings import Count, Positive, settings
from stratformer.structures.cloud import PointCloud

_NORMAL_NEIGHBOURS = 12


class Constant(Feature):
    """1 for every point."""

    def encode(self, values: np.ndarray, xyz: np.ndarray, voxel_size: float) -> np.ndarray:
        return np.ones((len(xyz), 1), dtype=np.float32)


@settings()
class Coordinates(Feature):
    """xyz times `scale`: from the crop's minimum, from the middle of its floor, or as the file has them (or its z)."""

    origin: Literal["minimum", "centre", "file", "file_centred"] = "minimum"
    scale: Positive = 1.0
    channels = 3

    @property
    def stored(self) -> str | None:
        return POSITION if self.origin.startswith("file") else None

    def read(self, cloud: PointCloud, source: str) -> np.ndarray:
        return cloud.xyz

    def encode(self, values: np.ndarray, xyz: np.ndarray, voxel_size: float) -> np.ndarray:
        xyz = values if self.stored else xyz
        if "centre" in self.origin:
            xyz = xyz - (xyz.min(axis=0) + xyz.max(axis=0)) * [0.5, 0.5, 0]
        return xyz * self.scale


class Normals(Feature):
    """Of a plane through the 12 nearest voxels, pointing up."""

    channels = 3

    def encode(self, values: np.ndarray, xyz: np.ndarray, voxel_size: float) -> np.ndarray:
        return fit_planes(xyz, _NORMAL_NEIGHBOURS).normals


class SurfaceNormals(Feature):
    """The file's own normals. Where it has none, they are estimated and face the crop's centre, as in a room."""

    channels = 3
    stored = NORMALS

    def read(self, cloud: PointCloud, source: str) -> np.ndarray:
        if all(name in cloud.fields for name in ("nx", "ny", "nz")):
            return np.nan_to_num(np.stack([scalar_field(cloud, name, source) for name in ("nx", "ny", "nz")], axis=1))
        for name in ("normals", "normal"):
            if name in cloud.fields and cloud.fields[name].shape == cloud.xyz.shape:
                return np.nan_to_num(cloud.fields[name])
        return np.zeros((len(cloud), 3))

    def encode(self, values: np.ndarray, xyz: np.ndarray, voxel_size: float) -> np.ndarray:
        lengths = np.linalg.norm(values, axis=1, keepdims=True)
        if lengths.all():
            return values / lengths
        fitted = fit_planes(xyz, _NORMAL_NEIGHBOURS).normals
        outward = (fitted * (xyz - xyz.max(axis=0) / 2)).sum(axis=1, keepdims=True) > 0
        return np.divide(values, lengths, out=np.where(outward, -fitted, fitted), where=lengths > 0)


@settings()
class Shape(Feature):
    """Roughness, flatness, steepness and the point's own offset, on scales that resolve a small part of a voxel."""

    neighbours: Annotated[Count, Field(ge=4)]
    channels = 4

    def encode(self, values: np.ndarray, xyz: np.ndarray, voxel_size: float) -> np.ndarray:
        planes = fit_planes(xyz, self.neighbours)
        flatness = 1 - 4 * planes.thickness / np.maximum(planes.spread, 1e-3 * voxel_size)
        roughness, offset = np.arcsinh(np.stack([planes.thickness, planes.offsets]) * (16 / voxel_size))
        return np.stack([roughness - 1.5, flatness * 1.5, planes.normals[:, 2] * 3 - 2, offset / 2], axis=1)
