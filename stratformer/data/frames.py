"""The frame that a model works in: z is up, and all three axes have the training data's unit."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stratformer.data.features.local_shape import fit_planes
from stratformer.errors import InputError

METRES_PER_UNIT = {"m": 1.0, "cm": 0.01, "mm": 0.001, "ft": 0.3048, "us-ft": 1200 / 3937}
_REPROJECT = "Reproject the file to a map projection such as UTM, for instance with PDAL's filters.reprojection."
_EARTH_RADII = (6.34e6, 6.40e6)
_LEAST_POINTS = 500


def rotation_to_z(up_axis: str | Sequence[float]) -> np.ndarray | None:
    """The matrix R for which `xyz @ R.T` has z up, or None if z is up already."""
    named = {sign + name: np.eye(3)[axis] * int(sign + "1") for axis, name in enumerate("xyz") for sign in ("", "-")}
    up = named.get(up_axis, np.zeros(3)) if isinstance(up_axis, str) else np.array(up_axis)
    if not up.any():
        raise InputError(f"data.up_axis must be x, y, z, -x, -y, -z or a vector like [0, -1, -1], not {up_axis!r}.")
    sideways = math.hypot(up[0], up[1])
    if sideways == 0 and up[2] > 0:
        return None
    from scipy.spatial.transform import Rotation

    hinge = np.array([up[1], -up[0], 0]) / sideways if sideways else np.array([1.0, 0, 0])
    matrix = Rotation.from_rotvec(hinge * math.atan2(sideways, up[2])).as_matrix()
    return np.rint(matrix) if isinstance(up_axis, str) else matrix


def unit_factors(cloud: Any, unit: float, scale: float | None, source: str) -> np.ndarray:
    """Returns [3], what turns the x, y and z of a cloud or reader into units of `unit` metres.

    `scale` overrides the CRS's units. Without either, the coordinates are taken to have that unit already.
    """
    units = cloud.units
    if units is not None and units.kind != "projected":
        what = "in degrees" if units.kind == "geographic" else "Earth-centred, where z is not up"
        if scale is None or units.kind == "geocentric":
            raise InputError(f"{source}: its CRS, {_crs_name(cloud.crs)}, is {what}. {_REPROJECT}")
    if scale is not None or units is None:
        return np.full(3, scale or 1.0)
    factors = np.array([units.horizontal, units.horizontal, units.vertical]) / unit
    return np.where(np.abs(factors - 1) < 1e-9, 1.0, factors)


def _crs_name(crs: Any) -> str:
    code = crs.to_authority()
    return f"{crs.name} ({':'.join(code)})" if code else crs.name


def require_map_coordinates(xyz: np.ndarray, source: str) -> None:
    """Refuses degrees and Earth-centred coordinates that no CRS declares, given a sample of the scan."""
    if len(xyz) < 100:
        return
    low, high = np.sort(xyz, axis=0)[[len(xyz) // 100, -1 - len(xyz) // 100]]
    across = (high - low)[:2].max()
    # A degree is some 100 km, so beside heights in metres the scene becomes a needle.
    if np.abs([low[:2], high[:2]]).max() <= 360 and 0 < across < min(1, (high - low)[2] / 100):
        raise InputError(f"{source}: x and y look like degrees of longitude and latitude. {_REPROJECT}")
    if _EARTH_RADII[0] < np.linalg.norm(low) < _EARTH_RADII[1] and abs(low[2]) > 40_000:
        raise InputError(f"{source}: the coordinates look Earth-centred (EPSG:4978), where z is not up. {_REPROJECT}")


class Side(NamedTuple):
    """A scan seems to lie on its side: `axis` is up, and it reaches `height` along z, with or without a floor there."""

    axis: str
    height: float
    has_floor: bool

    def is_plain(self, usual_extent: Sequence[float]) -> bool:
        """A corridor's walls outweigh its floor too, but it is no taller than the scans around it."""
        return is_flat(usual_extent) and (not self.has_floor or self.height > 1.5 * usual_extent[2])

    def refusal(self, source: str, rotation: np.ndarray | None) -> InputError:
        """`rotation` has been applied to the scan, whose own axes the message names."""
        undo = np.eye(3) if rotation is None else rotation
        found = _axis_name(np.eye(3)["xy".index(self.axis[-1])] * (-1 if self.axis[0] == "-" else 1) @ undo)
        assumed = _axis_name(undo[2])
        return InputError(
            f"{source} seems to lie on its side: {found} points up, not {assumed}. Say which axis does, with "
            f"`--up={found}` (predict) or `data.up_axis={found}` (train and evaluate); {assumed} keeps it as it is."
        )


def is_flat(extent: Sequence[float]) -> bool:
    """Only beside scans that are thinnest along z can another be said to lie on its side."""
    return extent[2] <= min(extent[:2])


def _axis_name(direction: np.ndarray) -> str:
    axis = int(np.abs(direction).argmax())
    return ("-" if direction[axis] < 0 else "") + "xyz"[axis]


def find_side(xyz: np.ndarray) -> Side | None:
    """Given a sample of a scan: x or y is up if the scan is thinnest along it, and most surfaces lie across it."""
    if len(xyz) < _LEAST_POINTS:
        return None
    low, high = np.quantile(xyz, [0.005, 0.995], axis=0)
    extent = high - low
    axis = int(extent.argmin())
    if extent[2] <= max(1.3 * extent[axis], extent.max() / 4):  # The second is a sliver at the edge of a survey.
        return None
    across = np.abs(fit_planes((xyz - low).astype(np.float32), 12).normals) > 0.9
    shares = across.mean(axis=0)
    if shares[axis] < max(0.3, 1.5 * shares[2]):
        return None
    from scipy.spatial import cKDTree

    # The underside is the smoother one or else the larger. With a floor and a ceiling, the sign is the usual one.
    plan = np.delete(xyz, axis, axis=1)
    near = cKDTree(plan).query(plan, 16)[1]
    bottom, top = (np.ptp(extreme(xyz[near, axis], axis=1)[near], axis=1).mean() for extreme in (np.min, np.max))
    upper = (xyz[across[:, axis], axis] > (low + high)[axis] / 2).mean()
    is_reversed = bottom > top if abs(bottom - top) > 0.15 * max(bottom, top) + 0.01 * extent[axis] else upper > 0.7
    return Side("-" * int(is_reversed) + "xy"[axis], float(extent[2]), bool(shares[2] > 0.1))


class Glimpse:
    """An even sample of a few thousand of the coordinates that pass by."""

    def __init__(self, size: int = 2048) -> None:
        self.xyz = np.empty((0, 3))
        self._size, self._stride = size, 1

    def add(self, xyz: np.ndarray) -> None:
        while len(self.xyz) + len(xyz) // self._stride > 3 * self._size:
            self.xyz, self._stride = self.xyz[::3], 3 * self._stride  # Powers of 2 would follow an image's columns.
        self.xyz = np.concatenate([self.xyz, xyz[:: self._stride]])
