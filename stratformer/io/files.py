"""Opens, writes and copies point-cloud files, choosing the format by extension."""

import os
import shutil
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import lazrs
import numpy as np

from stratformer._files import atomic_path
from stratformer.errors import InputError
from stratformer.io.arrays import NpyReader, NpzReader, write_npy, write_npz
from stratformer.io.changes import Changes, NewFields
from stratformer.io.comments import free_text
from stratformer.io.e57 import E57Reader
from stratformer.io.kitti import KittiReader, write_kitti
from stratformer.io.las.reader import LasReader
from stratformer.io.las.writer import copy_las, write_las
from stratformer.io.pcd import PcdReader, write_pcd
from stratformer.io.ply.reader import PlyReader
from stratformer.io.ply.writer import write_ply
from stratformer.io.reader import CloudReader, MemoryReader, check_name, naming_file
from stratformer.io.records import fits
from stratformer.io.source import SourceFile
from stratformer.io.text.reader import TextReader
from stratformer.io.text.writer import copy_text, write_text
from stratformer.structures.cloud import PointCloud

TEXT_SUFFIXES = (".xyz", ".pts", ".csv", ".tsv", ".txt", ".asc")
_READERS: dict[str, type[CloudReader]] = {
    ".las": LasReader,
    ".laz": LasReader,
    ".ply": PlyReader,
    ".pcd": PcdReader,
    ".e57": E57Reader,
    **dict.fromkeys(TEXT_SUFFIXES, TextReader),
    ".bin": KittiReader,
    ".npy": NpyReader,
    ".npz": NpzReader,
}
_WRITERS = {".pcd": write_pcd, ".bin": write_kitti, ".npy": write_npy, ".npz": write_npz}
READABLE_SUFFIXES = tuple(_READERS)
# Those that can be written with any fields. KITTI .bin holds only an intensity.
WRITABLE_SUFFIXES = tuple(suffix for suffix in _READERS if suffix not in (".e57", ".bin"))


def open_cloud(path: str | os.PathLike[str], *, columns: str | Sequence[str] | None = None) -> CloudReader:
    """Checks a file and returns a reader of its chunks, which holds it open until the end of a `with` block.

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
        file = SourceFile(path)
        if not file.size:
            raise InputError("the file is empty.")
        try:
            if issubclass(reader, TextReader | KittiReader | NpyReader | NpzReader):
                return reader(file, columns)
            return reader(file)
        finally:
            file.check_unedited()


def read_cloud(path: str | os.PathLike[str], *, columns: str | Sequence[str] | None = None) -> PointCloud:
    """Reads a whole file. The arguments are those of `open_cloud`."""
    with open_cloud(path, columns=columns) as reader:
        return reader.read()


def output_name(path: Path) -> Path:
    """The name for a labelled copy: COPC becomes plain LAZ, and a format that cannot take new fields becomes PLY."""
    if path.name.lower().endswith(".copc.laz"):
        return path.with_name(path.name[: -len(".copc.laz")] + path.suffix)
    return path if path.suffix.lower() in WRITABLE_SUFFIXES else path.with_suffix(".ply")


def write_cloud(path: str | os.PathLike[str], cloud: PointCloud) -> None:
    """Writes a cloud with all its fields, atomically, in the format of the extension."""
    path = Path(path)
    source = MemoryReader.of(cloud, path)
    if fits(cloud.xyz, np.float32):
        source._xyz_dtype = np.dtype(np.float32)
    with _output(path) as stream:
        _write(stream, path.suffix.lower(), source, Changes(source, None), None)


def copy_cloud(
    source: str | os.PathLike[str] | CloudReader,
    destination: str | os.PathLike[str],
    fields: Mapping[str, np.ndarray] | NewFields | None = None,
    *,
    remove: Collection[str] = (),
    note: str | None = None,
    before_replace: Callable[[Path], object] | None = None,
) -> None:
    """Copies a file chunk by chunk with fields added or replaced, atomically. `destination` may be the source.

    Every row and field is kept. Within one format, so is everything else: mesh faces and comments; LAS's stored
    coordinates, flags, records and waveforms; each cell of a text file as typed. A warning names what another format
    cannot take along. Nothing is written if the source has changed since it was opened.

    Args:
        source: a file or its reader.
        destination: its extension gives the format.
        fields: arrays with a row per point (memory maps will do), or a function ``(chunk, rows) -> arrays`` that is
            called in file order with each chunk and its slice of the file's rows. A field replaces the one of its name.
        remove: fields to leave out where present. The standard dimensions of LAS stay.
        note: text for a record in a LAS or LAZ copy, which a reader gives as `note`. By default the source's stays.
        before_replace: called with the finished file before it takes its place. It may raise to prevent that.
    """
    with ExitStack() as stack:
        reader = source if isinstance(source, CloudReader) else stack.enter_context(open_cloud(source))
        destination = Path(destination)
        suffix, changes = destination.suffix.lower(), Changes(reader, fields, remove)
        reader.check_copyable(destination)

        def finish(partial: Path) -> None:
            _copy_waveforms(reader, destination)
            reader.check_unchanged()
            if before_replace:
                before_replace(partial)
            if os.name == "nt":  # where an open file cannot be replaced
                reader.file.close()

        with _output(destination, finish) as stream:
            if isinstance(reader, LasReader) and _READERS[suffix] is LasReader:
                copy_las(stream, reader, changes, suffix == ".laz", note)
            elif isinstance(reader, TextReader) and _READERS[suffix] is TextReader:
                copy_text(stream, reader, changes, suffix)
            else:
                _write(stream, suffix, reader, changes, note)
        if _READERS[suffix] is not type(reader) and (lost := _left_behind(reader, suffix)):
            warnings.warn(f"{destination} cannot hold these parts of {reader.path}: {', '.join(lost)}.", stacklevel=2)


def _left_behind(source: CloudReader, suffix: str) -> list[str]:
    parts = ["the coordinate reference system"] if source.crs and source.crs.name != "E57" else []
    parts += ["the no-data declarations"] if source.no_data else []
    if suffix in (".ply", ".pcd"):
        parts = [f"{part} (but for a comment)" for part in parts]
    elif suffix in (".las", ".laz", ".npz"):
        parts = []
    elif free_text(source.comments):
        parts.append("the comments")
    return parts + source._extras()


def _copy_waveforms(source: CloudReader, destination: Path) -> None:
    waveforms = source.waveform_file() if isinstance(source, LasReader) else None
    if waveforms and _READERS[destination.suffix.lower()] is LasReader:
        target = destination.with_suffix(waveforms.suffix)
        if not (target.exists() and target.samefile(waveforms)):
            with atomic_path(target) as partial:
                shutil.copyfile(waveforms, partial)


@contextmanager
def _output(path: Path, before_replace: Callable[[Path], object] | None = None) -> Iterator[BinaryIO]:
    check_name(path)
    if path.suffix.lower() not in (*WRITABLE_SUFFIXES, ".bin"):
        raise InputError(f"Cannot write {path}: its extension is none of {', '.join(WRITABLE_SUFFIXES)}.")
    try:
        with atomic_path(path, before_replace) as partial, naming_file(path, "write"), partial.open("wb") as stream:
            yield stream
    except lazrs.LazrsError as error:  # lazrs hides the OSError of a failed write
        raise OSError(f"Cannot write {path}: {error}. Is the disk full?") from error


def _write(stream: BinaryIO, suffix: str, source: CloudReader, changes: Changes, note: str | None) -> None:
    if suffix in (".las", ".laz"):
        write_las(stream, source, changes, suffix == ".laz", note)
    elif suffix == ".ply":
        write_ply(stream, source, changes)
    elif suffix in _WRITERS:
        _WRITERS[suffix](stream, source, changes.chunks())
    else:
        write_text(stream, source, changes.chunks(), suffix)
