"""A room of the raw S3DIS release: one text file per object, a few of them with a damaged byte."""

import io
import logging
import re
from functools import cache
from pathlib import Path

import numpy as np

from stratformer.data.sources.files import make_cloud, visible
from stratformer.data.sources.scenes import Scene
from stratformer.errors import InputError
from stratformer.structures.cloud import PointCloud

log = logging.getLogger(__name__)

CLASS_NAMES = (
    *("ceiling", "floor", "wall", "beam", "column", "window", "door"),
    *("table", "chair", "sofa", "bookcase", "board", "clutter"),
)
_CLASS_OF_FILE = {name: index for index, name in enumerate(CLASS_NAMES)} | {"stairs": CLASS_NAMES.index("clutter")}
_STRAY_COPY = re.compile(r" \(\d+\)$")  # as in "wall_3 (1).txt"

# Every known defect is a space or a digit that has lost its bit 0x20. A run of such bytes is other damage.
_DAMAGED = bytes([0x00, *range(0x10, 0x1A)])
_REPAIR = bytes.maketrans(_DAMAGED, bytes(byte | 0x20 for byte in _DAMAGED))
_DAMAGED_RUN = re.compile(rb"[\x00\x10-\x19]{2}")


class RawRoom(Scene):
    """The objects of `Annotations/`, in the order of their names. The file of the whole room has no labels."""

    def __init__(self, name: str, folder: Path) -> None:
        files = [path for path in visible(folder / "Annotations", "*.txt") if not _STRAY_COPY.search(path.stem)]
        if not files:
            raise InputError(f"{folder} has neither Annotations/*.txt nor coord.npy. Unpack it again, or remove it.")
        super().__init__(name, files)
        self.folder, self.location = folder, str(folder)

    def load(self) -> PointCloud:
        classes = [_class_of(path) for path in self.sources]
        objects = [_read_object(path) for path in self.sources]
        table, counts = np.concatenate(objects), [len(points) for points in objects]
        label, instance = np.repeat(classes, counts), np.repeat(np.arange(len(objects)), counts)
        return make_cloud(self.folder, table[:, :3], table[:, 3:], label=label, instance=instance)


def _class_of(path: Path) -> int:
    name = path.stem.partition("_")[0]
    if name not in _CLASS_OF_FILE:
        raise InputError(f"{path}: '{name}' is not a class of S3DIS ({', '.join(_CLASS_OF_FILE)}). Remove the file.")
    return _CLASS_OF_FILE[name]


def _read_object(path: Path) -> np.ndarray:
    """[n, 6] float64: x, y, z, red, green and blue."""
    text = path.read_bytes()
    repaired = text.translate(_REPAIR)
    if repaired != text and not _DAMAGED_RUN.search(text):
        _report_repair(path)
        text = repaired
    table = _parse(text)
    if table is None:
        lines = text.splitlines()
        line = _first_bad_line(lines)
        raise InputError(
            f"{path}, line {line + 1}: {lines[line][:80]!r} is not 'x y z r g b' with colour in 0..255. "
            "Correct the line, or unpack the file again."
        )
    return table


@cache  # once, although every validation reads the room again
def _report_repair(path: Path) -> None:
    log.info("Repaired a damaged byte of %s in memory.", path)


def _parse(text: bytes) -> np.ndarray | None:
    if not text.strip():
        return np.empty((0, 6))
    try:
        table = np.loadtxt(io.BytesIO(text), ndmin=2, comments=None, encoding="ascii")
    except ValueError:
        return None
    sound = table.shape[1] == 6 and np.isfinite(table).all() and 0 <= table[:, 3:].min() <= table[:, 3:].max() <= 255
    return table if sound else None


def _first_bad_line(lines: list[bytes]) -> int:
    """Found by halving, as a file may have a million lines."""
    first, end = 0, len(lines)
    while end - first > 1:
        middle = (first + end) // 2
        first, end = (first, middle) if _parse(b"\n".join(lines[first:middle])) is None else (middle, end)
    return first
