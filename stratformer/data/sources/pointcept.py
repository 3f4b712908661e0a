"""Pointcept's layout: one folder per scene, one .npy file per field."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from stratformer.data.sources.files import codes_of, existing_root, load_array, make_cloud, visible
from stratformer.data.sources.folder import Splits
from stratformer.data.sources.hidden_names import Finder
from stratformer.data.sources.scenes import Scene, SceneDataset
from stratformer.errors import InputError
from stratformer.settings import checked
from stratformer.structures.cloud import PointCloud

COORDINATES = "coord.npy"
_FILES = {"colour": "color", "label": "segment", "instance": "instance", "intensity": "strength", "normals": "normal"}


class PointceptScene(Scene):
    """A scene folder. Its labels are training indices, with -1 for none.

    Args:
        labels: the name of the label file, without its extension.
        codes: if given, the code of each training index; no label then becomes 0.
    """

    def __init__(self, name: str, folder: Path, labels: str = "segment", codes: tuple[int, ...] | None = None) -> None:
        paths = {field: folder / f"{stem}.npy" for field, stem in (_FILES | {"label": labels}).items()}
        self.folder, self.location, self.codes = folder, str(folder), codes
        self.paths = {field: path for field, path in paths.items() if path.is_file()}
        super().__init__(name, [folder / COORDINATES, *self.paths.values()], labelled="label" in self.paths)

    def load(self) -> PointCloud:
        arrays: dict[str, np.ndarray] = {field: load_array(path) for field, path in self.paths.items()}
        if self.codes is not None and self.labelled:
            arrays["label"] = codes_of(arrays["label"], self.codes, 0, self.paths["label"])
        return make_cloud(self.folder, load_array(self.folder / COORDINATES), arrays.pop("colour", None), **arrays)


class PointceptDataset(SceneDataset):
    """Any data set that Pointcept has prepared. The config gives its classes.

    Args:
        splits: for each split, one or more subfolders or JSON lists of scene folders. A split that is not named
            here is the subfolder of its name, or else the JSON file of its name.
        labels: the name of the label file, without its extension.
    """

    @checked
    def __init__(self, root: Any, splits: Splits = None, labels: str = "segment") -> None:
        self.root, self.splits, self.labels = root, dict(splits or {}), labels

    def scenes(self, split: str) -> list[Scene]:
        root = existing_root(self.root, "Pointcept's split folders")
        parts = self.splits.get(split) or [f"{split}.json" if (root / f"{split}.json").is_file() else split]
        scenes: list[Scene] = []
        for part in parts:
            for folder in _scene_folders(root, Finder(root).plain(part, split)):
                name = folder.relative_to(root).as_posix().removeprefix(f"{split}/")
                scenes.append(PointceptScene(name, folder, self.labels))
        return scenes


def _scene_folders(root: Path, part: str) -> list[Path]:
    path = root / part
    if not path.exists():
        raise InputError(f"{path} does not exist. Name a split's folders or JSON lists in data.dataset.splits.")
    if path.is_dir():
        folders = [folder for folder in visible(path) if folder.is_dir()]
    else:
        folders = [root / name for name in _listed_names(path)]
    if not folders:
        raise InputError(f"{path} holds no scenes. Each is a folder with a {COORDINATES} in it.")
    return folders


def _listed_names(path: Path) -> list[str]:
    try:
        names = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(names, list) or not all(isinstance(name, str) and not Path(name).anchor for name in names):
        raise InputError(f'{path} must list scene folders relative to data.root, as in ["train/room1"].')
    return names
