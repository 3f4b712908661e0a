"""NumPy's .npy (a structured or [N, columns] array) and .npz (an array per field). Nothing is unpickled."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, BinaryIO

import numpy as np

from stratformer._files import NPY_LOCK
from stratformer.errors import InputError
from stratformer.io import comments, records
from stratformer.io.columns import Columns, coordinate_names, given_names, guess_names
from stratformer.io.reader import CloudReader, MemoryReader, truncated
from stratformer.io.source import SourceFile
from stratformer.structures.cloud import Fields, PointCloud

_POINT_ARRAYS = ("xyz", "points", "coord", "coords", "coordinates", "pos", "positions", "vertices")
_MAX_DEFLATE_RATIO = 1032
_COMMENTS = "comments"  # one string, with the CRS and the no-data values among its lines


class _ArrayReader(MemoryReader):
    def _hold_table(self, table: np.ndarray, columns: Columns, others: dict[str, np.ndarray]) -> None:
        if table.dtype.names and table.ndim == 1:
            named = records.columns_of(table)
        elif table.ndim == 2 and table.dtype.kind in "uif":
            records.check_field_count(table.shape[1])
            values = list(table.T.astype(table.dtype.newbyteorder("="), order="C"))
            names = given_names(columns) or guess_names(values, self.path)
            if len(names) != len(values):
                raise InputError(f"{len(names)} column names were given, but the array has {len(values)} columns.")
            named = dict(zip(names, values, strict=True))
        else:
            raise InputError(f"it holds {table.dtype} of shape {list(table.shape)}; points need [N, 3 or more].")
        records.check_unique([*named, *others])
        self._hold_named(named | others)

    def _hold_named(self, named: dict[str, np.ndarray]) -> None:
        records.check_field_count(len(named))
        self._xyz_names = coordinate_names(list(named)) or "xyz"
        self._hold_columns(named)


class NpyReader(_ArrayReader):
    def __init__(self, file: SourceFile, columns: Columns = None) -> None:
        super().__init__(file)
        with _numpy_errors(), file.stream() as stream:
            table = _read_array(stream, file.size)
        if columns is None and table.ndim == 2 and table.shape[0] == 3 and table.shape[1] > 16:
            raise InputError(f"its shape is {list(table.shape)}. Save the transpose, with a row per point.")
        self._hold_table(table, columns, {})


class NpzReader(_ArrayReader, comments.CommentedReader):
    """`others` holds the arrays without a row per point, which a copy keeps."""

    def __init__(self, file: SourceFile, columns: Columns = None) -> None:
        super().__init__(file)
        arrays = _read_archive(file)
        if _COMMENTS in arrays and arrays[_COMMENTS].dtype.kind == "U" and not arrays[_COMMENTS].ndim:
            self._take_comments(str(arrays.pop(_COMMENTS)).splitlines())
        names = [*filter(None, map(Fields(arrays).spelling, _POINT_ARRAYS)), *(arrays if len(arrays) == 1 else ())]
        axes = coordinate_names(list(arrays))
        leading = arrays[axes[0]] if axes else arrays[names[0]] if names else None
        if leading is None or leading.ndim == 0:
            raise InputError(f"it needs an [N, 3] array called xyz, or x, y and z; it holds {', '.join(arrays)}.")
        fields = {name: values for name, values in arrays.items() if values.shape[:1] == leading.shape[:1]}
        self.others = {name: values for name, values in arrays.items() if name not in fields}
        self.xyz_name = None if axes else names[0] if leading.shape[1:] == (3,) else "xyz"
        if axes:
            self._hold_named(fields)
        elif leading.shape[1:] == (3,) and leading.dtype.kind in "uif":
            self._xyz_dtype = leading.dtype
            self.hold(PointCloud(fields.pop(names[0]), fields, crs=self.crs, no_data=self.no_data))
        else:
            self._hold_table(fields.pop(names[0]), columns, fields)

    def _extras(self) -> list[str]:
        return [f"the array {name!r}" for name in self.others]


def _read_archive(file: SourceFile) -> dict[str, np.ndarray]:
    arrays = {}
    with _numpy_errors(), zipfile.ZipFile(file.stream()) as archive:
        records.check_field_count(len(archive.infolist()))
        for entry in archive.infolist():
            with archive.open(entry) as stream:
                size = min(entry.file_size, _MAX_DEFLATE_RATIO * file.size)
                values = _read_array(stream, size)
            arrays[entry.filename.removesuffix(".npy")] = values.astype(values.dtype.newbyteorder("="), copy=False)
    return arrays


def _read_array(stream: IO[bytes], size: int) -> np.ndarray:
    """NumPy allocates what the header promises before it reads, so the promise is checked first."""
    old = np.lib.format.read_magic(stream) == (1, 0)
    with NPY_LOCK:
        shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(stream)
    if dtype.hasobject:
        raise InputError("it holds pickled Python objects, which are never loaded. Save plain arrays.")
    if math.prod(shape) * max(dtype.itemsize, 1) > size - stream.tell():
        raise truncated(f"an array of shape {list(shape)}", f"{size - stream.tell():,} bytes")
    stream.seek(0)
    with NPY_LOCK:
        return np.lib.format.read_array(stream, allow_pickle=False)


@contextmanager
def _numpy_errors() -> Iterator[None]:
    damage = (ValueError, TypeError, EOFError, SyntaxError, RuntimeError, OSError, OverflowError)
    try:
        yield
    except InputError:
        raise
    except (*damage, tokenize.TokenError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"it is truncated, damaged or not a NumPy file ({error}).") from error


def write_npy(stream: BinaryIO, source: CloudReader, chunks: Iterator[PointCloud]) -> None:
    """Writes a structured array, which keeps the names and types of the fields."""
    cloud = _joined(chunks)
    columns = records.coordinate_columns(cloud, source._xyz_dtype) | dict(cloud.fields)
    _write_array(stream, records.records_of(columns))


def write_npz(stream: BinaryIO, source: CloudReader, chunks: Iterator[PointCloud]) -> None:
    """Writes ``xyz`` and an array per field. An .npz source keeps its names and other arrays."""
    cloud = _joined(chunks)
    template = source if isinstance(source, NpzReader) else None
    name = template.xyz_name if template else "xyz"
    if name is None:
        coordinates = records.coordinate_columns(cloud, source._xyz_dtype, source._xyz_names)
    else:
        coordinates = {name: cloud.xyz.astype(source._xyz_dtype)}
    records.check_unique([*coordinates, *cloud.fields])
    remarks = "\n".join(comments.comments_for(source, cloud.no_data))
    others = ({_COMMENTS: np.array(remarks)} if remarks else {}) | (template.others if template else {})
    with zipfile.ZipFile(stream, "w") as archive:
        for key, values in (others | coordinates | dict(cloud.fields)).items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as entry:
                _write_array(entry, values)


def _joined(chunks: Iterator[PointCloud]) -> PointCloud:
    """Long cells of a text file are held as Python strings, which would be pickled."""
    cloud = PointCloud.concatenate(chunks)
    for name, values in cloud.fields.items():
        if values.dtype == object and all(isinstance(value, str) for value in values.flat):
            cloud.fields[name] = values.astype(str)
    return cloud


def _write_array(stream: IO[bytes], values: np.ndarray) -> None:
    if values.dtype.hasobject:
        raise InputError("a field holds Python objects. Convert it to numbers or text.")
    np.lib.format.write_array(stream, values, allow_pickle=False)
