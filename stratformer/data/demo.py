"""Generated rooms with furniture, for trying the whole pipeline without any data.

``python -m stratformer.data.demo FOLDER`` writes them as a folder data set of PLY files.
"""

import argparse
import colorsys
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from stratformer._files import check_output
from stratformer.data.classes import ClassMap
from stratformer.data.sources.folder import Fold, FolderDataset, Splits
from stratformer.data.sources.scenes import Scene, SceneDataset
from stratformer.errors import InputError
from stratformer.io import write_cloud
from stratformer.settings import Count, Positive, checked, require
from stratformer.structures.cloud import PointCloud

_SPLITS = ("train", "val", "test")
_FLOOR, _WALL, _TABLE, _CRATE, _BALL = range(5)
# Hue, saturation and value. Each surface strays from its class's colour, so shape matters as well.
_COLOURS = [(0.08, 0.25, 0.55), (0.14, 0.10, 0.88), (0.06, 0.65, 0.60), (0.56, 0.55, 0.75), (0.96, 0.65, 0.85)]
_CELL = 1.1  # metres; a room's floor is a grid of such cells, with at most one object in each
_WALL_HEIGHT = 1.3
_NOISE = 0.003


class DemoDataset(SceneDataset):
    """Rooms of about 3 by 3 metres: a floor and two walls (stuff), and tables, crates and balls (things).

    Args:
        root: None to generate the rooms, or a folder data set with the same classes and fields.
        splits, columns, fold: As for a folder data set, if there is a ``root``.
        train_rooms: The size of the train split.
        held_out_rooms: The size of the val split, and of the test split.
        density: Points per square metre.
    """

    classes = ClassMap.from_dict(
        {"classes": ["floor", "wall", *({"name": name, "thing": True} for name in ("table", "crate", "ball"))]}
    )

    @checked
    def __init__(
        self,
        root: Any = None,
        splits: Splits = None,
        columns: str | Sequence[str] | None = None,
        fold: Fold = None,
        train_rooms: Count = 32,
        held_out_rooms: Count = 4,
        density: Annotated[Count | Positive, Field(ge=1)] = 600,
    ) -> None:
        require(root is not None or not (splits or fold), "data.dataset.splits and fold need files: give data.root.")
        self._folder = None if root is None else FolderDataset(root, splits, columns, fold)
        self._rooms = {split: train_rooms if split == "train" else held_out_rooms for split in _SPLITS}
        self._density = density

    def scenes(self, split: str) -> list[Scene]:
        if self._folder is not None:
            return self._folder.scenes(split)
        if split not in _SPLITS:
            raise InputError(f"The demo has no split '{split}'. Choose from {', '.join(_SPLITS)}.")
        return [_Room(_SPLITS.index(split), number, self._density) for number in range(self._rooms[split])]

    def held_out_splits(self) -> list[str]:
        return self._folder.held_out_splits() if self._folder else ["val"]

    def settled(self) -> Mapping[str, Any]:
        return self._folder.settled() if self._folder else {}

    def write(self, folder: str | Path, overwrite: bool = False) -> None:
        """Writes ``folder/<split>/room_<number>.ply`` with the fields red, green, blue, label and instance."""
        rooms = {Path(folder, split, f"{scene.name}.ply"): scene for split in _SPLITS for scene in self.scenes(split)}
        for path in rooms:
            check_output(path, overwrite)
        for path, scene in rooms.items():
            write_cloud(path, scene.load())


class _Room(Scene):
    def __init__(self, split: int, number: int, density: float) -> None:
        super().__init__(f"room_{number:02}")
        self._seed, self._density = (split, number), density
        self.variant = f"{self._seed} {density}"

    def load(self) -> PointCloud:
        rng = np.random.default_rng(self._seed)
        parts = list(_Builder(rng, self._density).room())
        sizes = [len(xyz) for _, xyz in parts]
        xyz = np.concatenate([xyz for _, xyz in parts])
        labels = np.repeat([label for label, _ in parts], sizes)
        instances = np.repeat(np.cumsum([label >= _TABLE for label, _ in parts]) - 1, sizes)
        colour = np.repeat([_shade(label, rng) for label, _ in parts], sizes, axis=0) + rng.normal(0, 0.02, xyz.shape)
        red, green, blue = (colour.clip(0, 1) * 255).astype(np.uint8).T
        fields: dict[str, np.ndarray] = {"label": labels.astype(np.uint8), "instance": instances.astype(np.int16)}
        return PointCloud(xyz + rng.normal(0, _NOISE, xyz.shape), {"red": red, "green": green, "blue": blue, **fields})


class _Builder:
    """Scatters points over surfaces. Objects stand on z = 0, centred on the z axis."""

    def __init__(self, rng: np.random.Generator, density: float) -> None:
        self._rng, self._density = rng, density

    def room(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the class and the points of the floor, the walls, and then each object."""
        rng = self._rng
        columns, rows = 3, rng.integers(2, 4)
        width, depth = columns * _CELL + 0.2, rows * _CELL + 0.2
        yield _FLOOR, self._rectangle([0, 0, 0], [width, depth, 0])
        yield _WALL, self._rectangle([0, depth, 0], [width, depth, _WALL_HEIGHT])
        yield _WALL, self._rectangle([0, 0, 0], [0, depth, _WALL_HEIGHT])
        shapes = {_TABLE: self._table, _CRATE: self._crate, _BALL: self._ball}
        labels = [*shapes, *rng.choice(list(shapes), rng.integers(0, 4))]
        for label, cell in zip(labels, rng.permutation(columns * rows), strict=False):
            angle = rng.uniform(0, math.pi)
            turn = np.array([[math.cos(angle), math.sin(angle), 0], [-math.sin(angle), math.cos(angle), 0], [0, 0, 1]])
            place = (np.array([cell % columns, cell // columns]) + 0.5) * _CELL + 0.1 + rng.uniform(-0.08, 0.08, 2)
            yield label, shapes[label]() @ turn + np.append(place, 0)

    def _table(self) -> np.ndarray:
        x, y, height = self._rng.uniform([0.32, 0.22, 0.55], [0.40, 0.28, 0.75])
        corners = [(sign_x * (x - 0.04), sign_y * (y - 0.04)) for sign_x in (-1, 1) for sign_y in (-1, 1)]
        legs = [self._box(0.025, 0.025, 0, height - 0.04) + np.append(corner, 0) for corner in corners]
        return np.concatenate([self._box(x, y, height - 0.04, height), *legs])

    def _crate(self) -> np.ndarray:
        x, y, height = self._rng.uniform([0.18, 0.18, 0.3], [0.3, 0.3, 0.7])
        return self._box(x, y, 0, height)

    def _ball(self) -> np.ndarray:
        radius = self._rng.uniform(0.2, 0.32)
        directions = self._rng.normal(size=(math.ceil(4 * math.pi * radius**2 * self._density), 3))
        return radius * directions / np.linalg.norm(directions, axis=1, keepdims=True) + [0, 0, radius]

    def _box(self, x: float, y: float, bottom: float, top: float) -> np.ndarray:
        """The lid and the four sides of the box that reaches ``x`` and ``y`` from the axis."""
        faces = [self._rectangle([-x, -y, top], [x, y, top])]
        for sign in (-1, 1):
            faces.append(self._rectangle([sign * x, -y, bottom], [sign * x, y, top]))
            faces.append(self._rectangle([-x, sign * y, bottom], [x, sign * y, top]))
        return np.concatenate(faces)

    def _rectangle(self, low: list[float], high: list[float]) -> np.ndarray:
        area = np.sort(np.subtract(high, low))[1:].prod()
        return self._rng.uniform(low, high, (math.ceil(area * self._density), 3))


def _shade(label: int, rng: np.random.Generator) -> tuple[float, float, float]:
    hue, saturation, value = _COLOURS[label] + rng.uniform(-1, 1, 3) * [0.06, 0.1, 0.12]
    return colorsys.hsv_to_rgb(hue % 1, saturation, value)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write the demo rooms as PLY files in train/, val/ and test/.")
    parser.add_argument("folder")
    parser.add_argument("--overwrite", action="store_true", help="replace files of the same names")
    try:
        DemoDataset().write(**vars(parser.parse_args()))
    except InputError as error:
        parser.exit(2, f"error: {error}\n")
