"""Reads E57 in chunks through pye57: all scans, with poses applied and points flagged invalid left out."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from stratformer.errors import InputError
from stratformer.io.reader import CHUNK_POINTS, CloudReader, truncated
from stratformer.io.source import SourceFile
from stratformer.structures.cloud import CHANNELS, STORED_PREFIX, PointCloud, parse_crs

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
_COLOURS = ("colorRed", "colorGreen", "colorBlue")
_NAMES = dict(zip((*_COLOURS, *_NORMALS), (*CHANNELS, "nx", "ny", "nz"), strict=True))
_VOIDED_BY = {"intensity": "isIntensityInvalid", "timeStamp": "isTimeStampInvalid"}
_VOIDED_BY |= dict.fromkeys(_COLOURS, "isColorInvalid")
_RETURNS = ("returnIndex", "returnCount")
_METRES = 'LOCAL_CS["E57",UNIT["metre",1]]'  # the standard allows no other unit


class _Scan(NamedTuple):
    rows: int
    system: str
    flag: str | None  # the field that marks invalid points
    fields: dict[str, np.dtype]
    limits: dict[str, tuple[float, float]]  # of the values that the sensor can give for colour and intensity
    rotation: np.ndarray
    translation: np.ndarray


class E57Reader(CloudReader):
    """libE57 opens files by name and allows one pass at a time, so each pass opens the file anew and checks it."""

    def __init__(self, file: SourceFile) -> None:
        super().__init__(file)
        if libe57 is None:
            raise InputError("E57 files need the package pye57. Install it with: pip install 'stratformer[e57]'")
        with self._open() as image:
            root, self._scans = image.root(), [_describe(node) for node in _scan_nodes(image)]
            self._photos = len(root["images2D"]) if root.isDefined("images2D") else 0
            self._stated_crs = root["coordinateMetadata"].value() if root.isDefined("coordinateMetadata") else ""
            promised = sum(scan.rows for scan in self._scans)
            if promised > 8 * file.size:
                raise truncated(f"{promised:,} points", f"{file.size:,} bytes")
            self.num_points = sum(map(_count_valid, [image] * len(self._scans), _scan_nodes(image), self._scans))
        names = dict.fromkeys(name for scan in self._scans for name in scan.fields)
        self._has_returns = any(name in names for name in _RETURNS)
        self._dtypes = {name: self._common_dtype(name) for name in names if name not in _RETURNS}
        if "rowIndex" in names:
            self._least_filler_rows = 2
        colour_limits = {scan.limits[name] for scan in self._scans for name in _COLOURS if name in scan.limits}
        intensity_limits = {scan.limits["intensity"] for scan in self._scans if "intensity" in scan.limits}
        self._rescaled = {"intensity": 1.0} if len(intensity_limits) > 1 else {}
        if colour_limits in ({(0, 1)}, {(0, 255)}, {(0, 65535)}):
            self._colour_scale = float(colour_limits.pop()[1])
        elif colour_limits:
            self._colour_scale = 65535.0
            self._rescaled |= dict.fromkeys(_COLOURS, 65535.0)

    def _common_dtype(self, name: str) -> np.dtype:
        """A field is NaN where a scan lacks it or flags it as invalid."""
        voided = any(_VOIDED_BY.get(name) in scan.fields for scan in self._scans)
        return np.result_type(*(scan.fields.get(name, np.float32) for scan in self._scans), *[np.float32] * voided)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            image = libe57.ImageFile(str(self.path), "r")
            try:
                self.file.check_unchanged()
                yield image
            finally:
                image.close()
        except (libe57.E57Exception, UnicodeDecodeError) as error:
            self.file.check_unchanged()
            reason = str(error).strip().partition("\n")[0]
            raise InputError(f"it is truncated or damaged ({reason}). Copy or export it again.") from error

    def _chunks(self, size: int) -> Iterator[PointCloud]:
        if not self.num_points:
            yield self._chunk(np.empty((0, 3)), {name: np.empty(0, dtype) for name, dtype in self._dtypes.items()})
            return
        with self._open() as image:
            for index, (node, scan) in enumerate(zip(_scan_nodes(image), self._scans, strict=True)):
                names = [*_SYSTEMS[scan.system], *scan.fields, *filter(None, [scan.flag])]
                for block in _blocks(image, node, names, min(size, scan.rows)):
                    valid = block[scan.flag] == 0 if scan.flag else slice(None)
                    xyz, values = _posed(scan, {name: values[valid] for name, values in block.items()})
                    if len(xyz):
                        yield self._chunk(xyz, self._fields(values, len(xyz), index))

    def _fields(self, block: Mapping[str, np.ndarray], count: int, scan_index: int) -> dict[str, np.ndarray]:
        fields = {}
        for name, dtype in self._dtypes.items():
            values = np.where(block.get(_VOIDED_BY.get(name, ""), 0), np.nan, block.get(name, np.full(count, np.nan)))
            if name in self._rescaled:
                low, high = self._scans[scan_index].limits.get(name, (0, 1))
                if name == "intensity":
                    fields[STORED_PREFIX + name] = values.astype(dtype)
                values = (values - low) * (self._rescaled[name] / (high - low or 1))
                if name == "intensity" or dtype.kind == "f":
                    dtype = np.dtype(np.float32)
                else:
                    values, dtype = np.clip(np.round(values), 0, 65535), np.dtype(np.uint16)
            fields[_NAMES.get(name, name)] = values.astype(dtype)
        if self._has_returns:
            number = block.get("returnIndex", np.zeros(count)) + 1
            fields["return_number"] = np.clip(number, 1, 255).astype(np.uint8)
            fields["number_of_returns"] = np.clip(block.get("returnCount", number), 1, 255).astype(np.uint8)
        if len(self._scans) > 1:
            fields["scan_index"] = np.full(count, scan_index, np.int32)
        return fields

    def _at_origin(self, chunk: PointCloud) -> np.ndarray:
        """A pose has moved the 0, 0, 0 of its scan to the scanner's position."""
        index = chunk.fields["scan_index"][0] if "scan_index" in chunk.fields else 0
        return (chunk.xyz == (self._scans[index].translation if self._scans else 0)).all(axis=1)

    def _read_crs(self) -> Any:
        with suppress(InputError):  # the entry is often free text
            return parse_crs(self._stated_crs.strip() or _METRES)
        return parse_crs(_METRES)

    def _extras(self) -> list[str]:
        poses = any(scan.translation.any() or (scan.rotation != np.eye(3)).any() for scan in self._scans)
        return [f"the photos ({self._photos})"] * bool(self._photos) + ["the scanner positions"] * poses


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
    measured = (name for name in (*_COLOURS, "intensity") if name in fields)
    limits = {name: found for name in measured if (found := _limits(node, prototype, name))}
    rows = node["points"].childCount()
    return _Scan(rows, system, flag if flag in names else None, fields, limits, rotation, translation)


def _limits(scan: Any, prototype: Any, name: str) -> tuple[float, float] | None:
    """As the scan states them, or else as the field's type does."""
    group, ends = "intensityLimits" if name == "intensity" else "colorLimits", (f"{name}Minimum", f"{name}Maximum")
    if scan.isDefined(group) and all(map(scan[group].isDefined, ends)):
        nodes = [scan[group][end] for end in ends]
        low, high = (
            node.scaledValue() if isinstance(node, libe57.ScaledIntegerNode) else node.value() for node in nodes
        )
        if low < high:
            return low, high
    node = get_node(prototype, name)
    scaled = isinstance(node, libe57.ScaledIntegerNode)
    low, high = (node.scaledMinimum(), node.scaledMaximum()) if scaled else (node.minimum(), node.maximum())
    return (low, high) if 0 < high - low <= 65535 else None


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
