"""What coordinates alone tell about a scan, in any unit: its spacing, which way is up, whether a camera took it."""

from dataclasses import dataclass

import numpy as np

from stratformer.data.frames import find_side
from stratformer.data.store.statistics import point_spacing
from stratformer.ops.spatial.voxels import voxel_sample

_VOXEL_STEPS = (1.5, 3.0, 6.0, 12.0)
_PLANE_TRIALS = 100


@dataclass(frozen=True)
class Shape:
    """The shape of one scan.

    Attributes:
        spacing: the median distance between neighbours.
        height: how far the scan rises above its ground along z, locally.
        voxel_shares: voxels per point, for voxels of `_VOXEL_STEPS` spacings.
        up_axis: the axis across which a floor lies; z where nothing speaks against it.
        from_camera: it is one view from the origin along z. `up_axis` then points at the camera.
    """

    spacing: float = 0.0
    height: float = 0.0
    voxel_shares: tuple[float, ...] = (1.0,) * len(_VOXEL_STEPS)
    up_axis: str = "z"
    from_camera: bool = False

    def voxels_per_point(self, voxel_size: float) -> float:
        return float(np.interp(voxel_size / (self.spacing or voxel_size), _VOXEL_STEPS, self.voxel_shares))


def measure_shape(patch: np.ndarray, sample: np.ndarray) -> Shape:
    """`patch` [n, 3] is a part of a scan at full density, `sample` [m, 3] a thin sample of all of it."""
    spacing = point_spacing(patch)
    if not spacing:
        return Shape()
    try:
        shares = tuple(len(voxel_sample(patch, step * spacing)[0]) / len(patch) for step in _VOXEL_STEPS)
    except ValueError:  # a stray point so far away that no grid reaches it
        shares = Shape.voxel_shares
    height = float(np.ptp(np.quantile(patch[:, 2], [0.02, 0.98])))
    toward_camera = _camera_axis(sample, spacing)
    side = None if toward_camera else find_side(sample)
    return Shape(spacing, height, shares, toward_camera or (side.axis if side else "z"), toward_camera is not None)


def _camera_axis(xyz: np.ndarray, spacing: float) -> str | None:
    """A camera's points fill a cone about z, and what stands on their main plane is on the camera's side of it."""
    side = np.sign(np.median(xyz[:, 2]))
    depth, sideways = side * xyz[:, 2], abs(xyz[:, :2]).max(axis=1)
    in_cone = (sideways < 1.5 * depth).mean() > 0.99 and xyz[:, 0].min() < 0 < xyz[:, 0].max()
    if not in_cone or len(xyz) < 100:
        return None
    point, normal = _main_plane(xyz, spacing)
    heights = (xyz - point) @ normal * -np.sign(point @ normal)
    if (heights > 2 * spacing).sum() <= (heights < -2 * spacing).sum():
        return None
    return "-z" if side > 0 else "z"


def _main_plane(xyz: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """A point and the normal of the plane with the most points, by random trials."""
    corners = xyz[np.random.default_rng(0).integers(len(xyz), size=(3, _PLANE_TRIALS))]
    normals = np.cross(corners[1] - corners[0], corners[2] - corners[0])
    lengths = np.linalg.norm(normals, axis=1)
    normals /= np.where(lengths > 0, lengths, 1)[:, None]
    distances = abs(xyz[:: len(xyz) // 2000 + 1] @ normals.T - (corners[0] * normals).sum(axis=1))
    best = np.argmax((distances < tolerance).sum(axis=0) * (lengths > 0))
    return corners[0, best], normals[best]
