"""SemanticKITTI (Behley et al., ICCV 2019), as it is downloaded."""

from typing import Any

from stratformer.data.classes import ClassMap
from stratformer.data.sources.files import check_split, existing_root, load_records, make_cloud, visible
from stratformer.data.sources.scenes import Scene, SceneDataset
from stratformer.settings import require
from stratformer.structures.cloud import PointCloud

_SEQUENCES = {"train": (0, 1, 2, 3, 4, 5, 6, 7, 9, 10), "val": (8,), "test": range(11, 22)}
# The benchmark's learning map. The first id is the one written back.
_THINGS = {
    "car": [10, 252],
    "bicycle": 11,
    "motorcycle": 15,
    "truck": [18, 258],
    "other-vehicle": [20, 13, 16, 256, 257, 259],
    "person": [30, 254],
    "bicyclist": [31, 253],
    "motorcyclist": [32, 255],
}
_STUFF = {"road": [40, 60], "parking": 44, "sidewalk": 48, "other-ground": 49, "building": 50, "fence": 51}
_STUFF |= {"vegetation": 70, "trunk": 71, "terrain": 72, "pole": 80, "traffic-sign": 81}
_CLASSES = [{"name": name, "codes": ids, "thing": name in _THINGS} for name, ids in (_THINGS | _STUFF).items()]


class SemanticKITTIDataset(SceneDataset):
    """Sweeps named like `08/000123`, labelled with the benchmark's raw ids."""

    classes = ClassMap.from_dict({"classes": _CLASSES, "ignore": [0, 1, 52, 99]})

    def __init__(self, root: Any) -> None:
        self.root = root

    def scenes(self, split: str) -> list[Scene]:
        check_split(split)
        root = existing_root(self.root, "dataset/sequences/ or sequences/")
        sequences = root / ("dataset/sequences" if (root / "dataset").is_dir() else "sequences")
        scenes: list[Scene] = []
        for folder in (sequences / f"{number:02}" for number in _SEQUENCES[split]):
            scans = visible(folder / "velodyne", "*.bin")
            require(scans, f"{folder / 'velodyne'} has no scans, and the {split} split needs them. Unpack them there.")
            for scan in scans:
                labels = [] if split == "test" else [folder / "labels" / f"{scan.stem}.label"]
                scenes.append(_Sweep(f"{folder.name}/{scan.stem}", [scan, *labels], bool(labels)))
        return scenes


class _Sweep(Scene):
    def load(self) -> PointCloud:
        table = load_records(self.sources[0], "<f4", 4)
        words = load_records(self.sources[1], "<u4") if self.labelled else None
        label = None if words is None else words & 0xFFFF
        # An instance number is unique only beside the raw id, so the whole word is the object's.
        return make_cloud(self.sources[0], table[:, :3], None, intensity=table[:, 3], label=label, instance=words)
