"""The source slot: named scenes, split by purpose, that load as point clouds."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from stratformer.data.classes import ClassMap
from stratformer.data.content import ContentHash
from stratformer.io import open_cloud, read_cloud
from stratformer.io.files import TEXT_SUFFIXES
from stratformer.io.reader import CHUNK_POINTS
from stratformer.io.sampling import sample_points
from stratformer.structures.cloud import PointCloud


class Scene(ABC):
    """One scan. Scenes are picklable and hold no points.

    Attributes:
        name: Unique within its split; the key of its scores.
        sources: The files it is made from. A change to any of them makes its cache entry stale.
        labelled: False if it is known to have no labels, as in a benchmark's hidden test split.
        variant: Whatever decides the points besides the name and the sources, such as a reading option.
    """

    variant = ""

    def __init__(self, name: str, sources: Sequence[Path] = (), labelled: bool = True) -> None:
        self.name = name
        self.sources = tuple(sources)
        self.labelled = labelled

    @abstractmethod
    def load(self) -> PointCloud:
        """Returns all rows, with labels in the data set's own codes."""

    def chunks(self, size: int) -> Iterator[PointCloud]:
        """Yields the rows in order: `size` at a time if the scene can be streamed, otherwise all at once."""
        yield self.load()

    @cached_property
    def num_points(self) -> int:
        return sum(map(len, self.chunks(CHUNK_POINTS)))

    @cached_property
    def content_hash(self) -> str:
        """The same for the same points, whatever their file's name, format or order."""
        content = ContentHash()
        for chunk in self.chunks(CHUNK_POINTS):
            content.add(chunk.xyz)
        return content.digest

    @property
    def unit(self) -> float | None:
        """Metres per unit of x and y, if that is known without reading the points."""
        return None

    @cached_property
    def location(self) -> str:
        """What messages call the scene."""
        return str(self.sources[0]) if self.sources else f"Scene {self.name}"


class FileScene(Scene):
    """A scene that is one file in any readable format. `columns` names those of a file that does not."""

    def __init__(self, name: str, path: Path, columns: str | Sequence[str] | None = None) -> None:
        super().__init__(name, [path])
        self.path, self._columns, self.variant = path, columns, str(columns)

    def load(self) -> PointCloud:
        return read_cloud(self.path, columns=self._columns)

    def chunks(self, size: int) -> Iterator[PointCloud]:
        with open_cloud(self.path, columns=self._columns) as reader:
            yield from reader.chunks(size)

    @property
    def unit(self) -> float | None:
        if self.path.suffix.lower() in TEXT_SUFFIXES:  # Text states none, and is slow to open.
            return None
        with open_cloud(self.path, columns=self._columns) as reader:
            units = reader.units
        return units.horizontal if units is not None and units.kind == "projected" else None


class StripScene(FileScene):
    """The last `share` of a file's points along its longest side or, for `rest`, all the others."""

    def __init__(self, whole: FileScene, share: float, rest: bool) -> None:
        super().__init__(whole.name, whole.path, whole._columns)
        self._whole, self._share, self._rest = whole, share, rest
        self.variant += f" {share} {rest}"

    @cached_property
    def content_hash(self) -> str:
        """The rest stands for the whole file, which is no held-out scan once that has been trained on."""
        return self._whole.content_hash if self._rest else super().content_hash

    def load(self) -> PointCloud:
        return PointCloud.concatenate(self.chunks(CHUNK_POINTS))

    def chunks(self, size: int) -> Iterator[PointCloud]:
        with open_cloud(self.path, columns=self._columns) as reader:
            xyz = sample_points(reader, 10_000)[0].xyz
            axis = int(np.ptp(xyz, axis=0).argmax()) if len(xyz) else 0
            cut = np.quantile(xyz[:, axis], 1 - self._share) if len(xyz) else 0
            yield from (chunk.select((chunk.xyz[:, axis] > cut) != self._rest) for chunk in reader.chunks(size))


class SceneDataset(ABC):
    """Scenes by split. Constructors take the root folder and plain settings, and do not touch the disk.

    Attributes:
        classes: The data set's own class map, or None if the config must give one.
        val_is_test: Whether "val" is the test split, on which no checkpoint may be chosen.
    """

    classes: ClassMap | None = None
    val_is_test = False

    @abstractmethod
    def scenes(self, split: str) -> list[Scene]:
        """Returns the scenes of "train", "val" or "test" in a fixed order. A missing or empty split is an error."""

    def held_out_splits(self) -> list[str]:
        """The splits that are checked along with "train" before a run starts."""
        return ["val"]

    def settled(self) -> Mapping[str, Any]:
        """Settings that a checkpoint stores in place of the given ones, such as the files that a pattern matches."""
        return {}
