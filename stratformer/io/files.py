"""Opens, writes and copies point-cloud files, choosing the format by extension."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import lazrs
import numpy as np

from stratformer._files import atomic_path
from stratformer.errors import InputError
from stratformer.io.arrays import NpyReader, NpzReader, write_npy, write_npz
from stratformer.io.e57 import E57Reader
from stratformer.io.kitti import KittiReader, write_kitti
from stratformer.io.las import LasReader
from stratformer.io.las_writer import copy_las, write_las
from stratformer.io.pcd import PcdReader, write_pcd
from stratformer.io.ply import PlyReader, write_ply
from stratformer.io.reader import CloudReader, MemoryReader, naming_file
from stratformer.io.records import fits
from stratformer.io.text import TextReader, write_text
from stratformer.structures.cloud import Fields, PointCloud

NewFields = Callable[[PointCloud, slice], Mapping[str, np.ndarray]]

_READERS: dict[str, type[CloudReader]] = {
    ".las": LasReader,
    ".laz": LasReader,
    ".ply": PlyReader,
    ".pcd": PcdReader,
    ".e57": E57Reader,
    **dict.fromkeys((".xyz", ".pts", ".csv", ".tsv", ".txt", ".asc"), TextReader),
    ".bin": KittiReader,
    ".npy": NpyReader,
    ".npz": NpzReader,
}
_WRITERS = {".ply": write_ply, ".pcd": write_pcd, ".bin": write_kitti, ".npy": write_npy, ".npz": write_npz}
READABLE_SUFFIXES = tuple(_READERS)
# Those that can be written with any fields. KITTI .bin holds only an intensity.
WRITABLE_SUFFIXES = tuple(suffix for suffix in _READERS if suffix not in (".e57", ".bin"))


def open_cloud(path: str | os.PathLike[str], *, columns: str | Sequence[str] | None = None) -> CloudReader:
    """Checks a file and returns a reader of its chunks. LAS, LAZ, E57, .bin and binary PLY and PCD are streamed.

    Args:
        path: a file with one of `READABLE_SUFFIXES`.
        columns: names for the columns of a text file, a plain .npy array or a .bin file, such as ``"x y z label"``.
            Formats that name their own fields ignore it.
    """
    path = Path(path)
    with naming_file(path):
        if not path.is_file():
            raise InputError("it is a folder, not a file." if path.is_dir() else "there is no such file.")
        reader = _READERS.get(path.suffix.lower())
        if reader is None:
            raise InputError(f"its extension is none of {', '.join(READABLE_SUFFIXES)}.")
        if not os.access(path, os.R_OK):
            raise InputError("permission denied.")
        if not path.stat().st_size:
            raise InputError("the file is empty.")
        if issubclass(reader, TextReader | KittiReader | NpyReader | NpzReader):
            return reader(path, columns)
        return reader(path)


def read_cloud(path: str | os.PathLike[str], *, columns: str | Sequence[str] | None = None) -> PointCloud:
    """Reads a whole file. The arguments are those of `open_cloud`."""
    return open_cloud(path, columns=columns).read()


def write_cloud(path: str | os.PathLike[str], cloud: PointCloud) -> None:
    """Writes a cloud with all its fields, atomically, in the format of the extension."""
    path = Path(path)
    source = MemoryReader(path, cloud)
    if fits(cloud.xyz, np.float32):
        source._xyz_dtype = np.dtype(np.float32)
    with _output(path) as stream:
        _write(stream, path.suffix.lower(), source, iter([cloud.with_fields(cloud.fields)]))


def copy_cloud(
    source: str | os.PathLike[str] | CloudReader,
    destination: str | os.PathLike[str],
    fields: Mapping[str, np.ndarray] | NewFields | None = None,
    *,
    remove: Collection[str] = (),
) -> None:
    """Copies a file chunk by chunk with fields added or replaced, atomically. `destination` may be the source.

    Every row and field is kept. Within one format, so is everything else: mesh faces and comments; LAS's stored
    coordinates, flags, CRS and records. A warning names what another format cannot take along.

    Args:
        source: a file or its reader.
        destination: its extension gives the format.
        fields: arrays with a row per point (memory maps will do), or a function ``(chunk, rows) -> arrays`` that is
            called in file order with each chunk and its slice of the file's rows. A field replaces the one of its name.
        remove: fields to leave out where present. The standard dimensions of LAS stay.
    """
    reader = source if isinstance(source, CloudReader) else open_cloud(source)
    destination = Path(destination)
    suffix = destination.suffix.lower()
    new_fields = _checked(fields if callable(fields) else _sliced(fields or {}, reader.num_points))
    with _output(destination) as stream:
        same_format = _READERS[suffix] is type(reader)
        if not same_format and (extras := reader._extras()):
            warnings.warn(f"{destination} cannot hold {' and '.join(extras)} of {reader.path}.", stacklevel=2)
        if same_format and isinstance(reader, LasReader):
            copy_las(stream, reader, new_fields, remove, compress=suffix == ".laz")
        else:
            _write(stream, suffix, reader, _changed_chunks(reader, new_fields, remove))


@contextmanager
def _output(path: Path) -> Iterator[BinaryIO]:
    with naming_file(path, "write"):
        if path.suffix.lower() not in (*WRITABLE_SUFFIXES, ".bin"):
            raise InputError(f"its extension is none of {', '.join(WRITABLE_SUFFIXES)}.")
        try:
            with atomic_path(path) as temporary, temporary.open("wb") as stream:
                yield stream
        except lazrs.LazrsError as error:  # lazrs hides the OSError of a failed write
            raise OSError(f"Cannot write {path}: {error}. Is the disk full?") from error


def _write(stream: BinaryIO, suffix: str, source: CloudReader, chunks: Iterator[PointCloud]) -> None:
    if suffix in (".las", ".laz"):
        write_las(stream, PointCloud.concatenate(chunks), compress=suffix == ".laz")
    elif suffix in _WRITERS:
        _WRITERS[suffix](stream, source, chunks)
    else:
        write_text(stream, source, chunks, suffix)


def _sliced(fields: Mapping[str, np.ndarray], num_points: int) -> NewFields:
    for name, values in fields.items():
        if len(values) != num_points:
            raise InputError(f"Field {name!r} has {len(values):,} rows, but the file has {num_points:,} points.")
    return lambda _chunk, rows: {name: values[rows] for name, values in fields.items()}


def _checked(new_fields: NewFields) -> NewFields:
    """Insists on the same names and types for every chunk, since the header is written from the first."""
    layouts = set()

    def checked(chunk: PointCloud, rows: slice) -> Fields:
        fields = chunk.with_fields(new_fields(chunk, rows)).fields
        layouts.add(tuple((name, values.dtype.name, values.shape[1:]) for name, values in fields.items()))
        if len(layouts) > 1:
            raise InputError(f"the new fields must have the same names and types in every chunk, not {layouts}.")
        return fields

    return checked


def _changed_chunks(reader: CloudReader, new_fields: NewFields, remove: Collection[str]) -> Iterator[PointCloud]:
    start = 0
    for chunk in reader.chunks():
        added = new_fields(chunk, slice(start, start + len(chunk)))
        fields = Fields(chunk.fields)
        for name in remove:
            fields.pop(name, None)
        fields.update(added)
        yield chunk.with_fields(fields)
        start += len(chunk)
