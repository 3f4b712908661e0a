"""Reads E57 in chunks through pye57: all scans, with poses applied and points flagged invalid left out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stratformer.errors import InputError
from stratformer.io.reader import CHUNK_POINTS, CloudReader, truncated
from stratformer.structures.cloud import PointCloud

try:
    from pye57 import libe57
    from pye57.utils import get_node
except ImportError:
    libe57 = None

_SYSTEMS = {
    "cartesian": ("cartesianX", "cartesianY", "cartesianZ"),
    "spherical": ("sphericalRange", "sphericalAzimuth", "sphericalElevation"),
}
_NORMALS = ("nor:normalX", "nor:normalY", "nor:normalZ")
_NAMES = dict(
    zip(("colorRed", "colorGreen", "colorBlue", *_NORMALS), ("red", "green", "blue", "nx", "ny", "nz"), strict=True)
)


class _Scan(NamedTuple):
    rows: int
    system: str
    flag: str | None  # the field that marks invalid points
    fields: dict[str, np.dtype]
    rotation: np.ndarray
    translation: np.ndarray


class E57Reader(CloudReader):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        if libe57 is None:
            raise InputError("E57 files need the package pye57. Install it with: pip install pye57")
        with self._open() as image:
            self._scans = [_describe(node) for node in _scan_nodes(image)]
            promised, size = sum(scan.rows for scan in self._scans), path.stat().st_size
            if promised > 8 * size:
                raise truncated(f"{promised:,} points", f"{size:,} bytes")
            self.num_points = sum(map(_count_valid, [image] * len(self._scans), _scan_nodes(image), self._scans))
        self._dtypes: dict[str, np.dtype] = {}
        for name in dict.fromkeys(name for scan in self._scans for name in scan.fields):
            # A field that a scan lacks is NaN there.
            self._dtypes[name] = np.result_type(*(scan.fields.get(name, np.float32) for scan in self._scans))

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            image = libe57.ImageFile(str(self.path), "r")
            try:
                yield image
            finally:
                image.close()
        except (libe57.E57Exception, UnicodeDecodeError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise InputError(f"it is truncated or damaged ({reason}). Copy or export it again.") from error

    def _chunks(self, size: int) -> Iterator[PointCloud]:
        if not self.num_points:
            yield self._chunk(np.empty((0, 3)), {}, 0)
            return
        with self._open() as image:
            for index, (node, scan) in enumerate(zip(_scan_nodes(image), self._scans, strict=True)):
                names = [*_SYSTEMS[scan.system], *scan.fields, *filter(None, [scan.flag])]
                for block in _blocks(image, node, names, min(size, scan.rows)):
                    valid = block[scan.flag] == 0 if scan.flag else slice(None)
                    xyz, fields = _posed(scan, {name: values[valid] for name, values in block.items()})
                    if len(xyz):
                        yield self._chunk(xyz, fields, index)

    def _chunk(self, xyz: np.ndarray, values: Mapping[str, np.ndarray], scan_index: int) -> PointCloud:
        fields = {
            _NAMES.get(name, name): values[name].astype(dtype)
            if name in values
            else np.full(len(xyz), np.nan).astype(dtype)
            for name, dtype in self._dtypes.items()
        }
        if len(self._scans) > 1:
            fields["scan_index"] = np.full(len(xyz), scan_index, np.int32)
        return PointCloud(xyz, fields, colour_scale=self._find_colour_scale)


def _scan_nodes(image: Any) -> list[Any]:
    scans = image.root()["data3D"]
    return [scans[index] for index in range(len(scans))]


def _describe(node: Any) -> _Scan:
    prototype = libe57.StructureNode(node["points"].prototype())
    names = [prototype.get(index).elementName() for index in range(prototype.childCount())]
    system = next((system for system, axes in _SYSTEMS.items() if set(axes) <= set(names)), None)
    if system is None:
        raise InputError(f"a scan has neither Cartesian nor spherical coordinates; its fields are {', '.join(names)}.")
    flag = f"{system}InvalidState"
    dtypes = {name: _dtype(get_node(prototype, name)) for name in names if not name.startswith(tuple(_SYSTEMS))}
    fields = {name: dtype for name, dtype in dtypes.items() if dtype is not None}
    rotation = _rotation_matrix(_pose_part(node, "rotation", {"w": 1.0, "x": 0.0, "y": 0.0, "z": 0.0}))
    translation = _pose_part(node, "translation", dict.fromkeys("xyz", 0.0))
    return _Scan(node["points"].childCount(), system, flag if flag in names else None, fields, rotation, translation)


def _dtype(node: Any) -> np.dtype | None:
    if isinstance(node, libe57.IntegerNode):
        limits = [np.iinfo(dtype) for dtype in (np.uint8, np.uint16, np.int32, np.int64)]
        return next(limit.dtype for limit in limits if limit.min <= node.minimum() and node.maximum() <= limit.max)
    if isinstance(node, libe57.FloatNode) and node.precision() == libe57.E57_SINGLE:
        return np.dtype(np.float32)
    return np.dtype(np.float64) if isinstance(node, libe57.FloatNode | libe57.ScaledIntegerNode) else None


def _pose_part(node: Any, part: str, identity: dict[str, float]) -> np.ndarray:
    """By name: writers differ in the order of a quaternion's parts."""
    if not node.isDefined("pose") or not node["pose"].isDefined(part):
        return np.array(list(identity.values()))
    return np.array([node["pose"][part][name].value() for name in identity], np.float64)


def _rotation_matrix(quaternion: np.ndarray) -> np.ndarray:
    length = np.linalg.norm(quaternion)
    if length == 0:  # some writers leave an unused rotation at zero
        return np.eye(3)
    w, x, y, z = quaternion / length
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    return np.eye(3) + 2 * w * cross + 2 * cross @ cross


def _count_valid(image: Any, node: Any, scan: _Scan) -> int:
    """Decodes one field, which also shows at once whether the scan has as many points as it says."""
    name = scan.flag or _SYSTEMS[scan.system][0]
    held = valid = 0
    for block in _blocks(image, node, [name], min(CHUNK_POINTS, scan.rows)):
        held += len(block[name])
        valid += int((block[name] == 0).sum()) if scan.flag else len(block[name])
    if held < scan.rows:
        raise truncated(f"{scan.rows:,} points in a scan", f"{held:,}")
    return valid


def _blocks(image: Any, node: Any, names: list[str], size: int) -> Iterator[dict[str, np.ndarray]]:
    if size <= 0:
        return
    arrays, buffers = {name: np.empty(size) for name in names}, libe57.VectorSourceDestBuffer()
    for name, array in arrays.items():
        buffers.append(libe57.SourceDestBuffer(image, name, array, size, True, True))
    reader = node["points"].reader(buffers)
    try:
        while count := reader.read():
            yield {name: array[:count] for name, array in arrays.items()}
    finally:
        reader.close()


def _posed(scan: _Scan, block: dict[str, np.ndarray]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Coordinates and fields in the file's common frame."""
    axes = [block[name] for name in _SYSTEMS[scan.system]]
    if scan.system == "spherical":
        distance, azimuth, elevation = axes
        level = distance * np.cos(elevation)
        axes = [level * np.cos(azimuth), level * np.sin(azimuth), distance * np.sin(elevation)]
    if all(name in block for name in _NORMALS):
        block.update(zip(_NORMALS, scan.rotation @ np.stack([block[name] for name in _NORMALS]), strict=True))
    return np.stack(axes, axis=1) @ scan.rotation.T + scan.translation, block
