"""nuScenes lidarseg (Caesar et al., CVPR 2020; Fong et al., 2022), as it is downloaded."""

import json
from pathlib import Path
from typing import Any, Literal

import numpy as np

from stratformer.data.classes import ClassMap
from stratformer.data.sources.files import (
    check_split,
    codes_of,
    existing_root,
    expand,
    load_records,
    make_cloud,
    well_formed,
)
from stratformer.data.sources.scenes import Scene, SceneDataset
from stratformer.settings import checked, require
from stratformer.structures.cloud import PointCloud

# The split and the classes of nuscenes-devkit 1.2. A class's code is its position, from 1.
_VAL = {
    "trainval": expand("""
        3 12-18 35-36 38-39 92-110 221 268-278 329-332 344-346 519-524 552-565 625-627 629-630 632-638 770-771 775
        777-778 780-784 794-800 802 904-917 919-931 962-963 966-969 971-972 1059-1073
    """),
    "mini": (103, 916),
}
_CATEGORIES = {
    "barrier": ["movable_object.barrier"],
    "bicycle": ["vehicle.bicycle"],
    "bus": ["vehicle.bus.bendy", "vehicle.bus.rigid"],
    "car": ["vehicle.car"],
    "construction vehicle": ["vehicle.construction"],
    "motorcycle": ["vehicle.motorcycle"],
    "pedestrian": [f"human.pedestrian.{kind}" for kind in ("adult", "child", "police_officer", "construction_worker")],
    "traffic cone": ["movable_object.trafficcone"],
    "trailer": ["vehicle.trailer"],
    "truck": ["vehicle.truck"],
    "driveable surface": ["flat.driveable_surface"],
    "other flat": ["flat.other"],
    "sidewalk": ["flat.sidewalk"],
    "terrain": ["flat.terrain"],
    "manmade": ["static.manmade"],
    "vegetation": ["static.vegetation"],
}


class NuScenesDataset(SceneDataset):
    """The top lidar's key frames, named by their sample-data token, with the challenge's 16 classes."""

    classes = ClassMap.from_dict(
        {"classes": [{"name": name, "codes": code} for code, name in enumerate(_CATEGORIES, 1)], "ignore": 0}
    )

    @checked
    def __init__(self, root: Any, version: Literal["trainval", "mini"] = "trainval") -> None:
        self.root, self.version = root, version

    def scenes(self, split: str) -> list[Scene]:
        check_split(split)
        root = existing_root(self.root, "samples/, lidarseg/ and v1.0-trainval/")
        tables = root / f"v1.0-{'test' if split == 'test' else self.version}"
        require(tables.is_dir(), f"{tables} does not exist. Unpack it there, or set data.dataset.version=mini.")
        drives = _table(tables / "scene.json", "token", "name")
        drive_of = _table(tables / "sample.json", "token", "scene_token")
        with well_formed(tables / "sample_data.json") as text:
            sweeps = {
                row["token"]: (root / row["filename"], int(drives[drive_of[row["sample_token"]]][-4:]))
                for row in json.loads(text)
                if row["is_key_frame"] and "/LIDAR_TOP/" in row["filename"]
            }
        if split == "test":
            return [_Sweep(token, [path], ()) for token, (path, _) in sorted(sweeps.items())]
        labels = _table(tables / "lidarseg.json", "sample_data_token", "filename")
        names = _table(tables / "category.json", "index", "name")
        code_of = {category: code for code, members in enumerate(_CATEGORIES.values(), 1) for category in members}
        codes = tuple(code_of.get(names[index], 0) for index in sorted(names))
        chosen = sorted(
            token for token in labels.keys() & sweeps if (sweeps[token][1] in _VAL[self.version]) == (split == "val")
        )
        require(chosen, f"{tables} lists no labelled sweep of the {split} split.")
        return [_Sweep(token, [sweeps[token][0], root / labels[token]], codes) for token in chosen]


def _table(path: Path, key: str, value: str) -> dict[Any, Any]:
    require(path.is_file(), f"{path} is missing. Unpack nuScenes, and then its lidarseg add-on over it.")
    with well_formed(path) as text:
        return {row[key]: row[value] for row in json.loads(text)}


class _Sweep(Scene):
    def __init__(self, token: str, sources: list[Path], codes: tuple[int, ...]) -> None:
        super().__init__(token, sources, bool(codes))
        self._codes = codes

    def load(self) -> PointCloud:
        table, label = load_records(self.sources[0], "<f4", 5), None
        if self.labelled:
            label = codes_of(load_records(self.sources[1], "u1").astype(np.int64), self._codes, 0, self.sources[1])
        return make_cloud(self.sources[0], table[:, :3], None, intensity=table[:, 3], ring=table[:, 4], label=label)
