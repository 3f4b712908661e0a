"""ScanNet++ (Yeshwanth et al., ICCV 2023), as it is downloaded: mesh vertices with the benchmark's 100 classes."""

import csv
import json
from pathlib import Path
from typing import Any

from stratformer.data.classes import ClassMap
from stratformer.data.sources.files import (
    check_split,
    existing_root,
    make_cloud,
    paint_objects,
    read_mesh,
    read_segments,
    well_formed,
)
from stratformer.data.sources.scenes import Scene, SceneDataset
from stratformer.settings import require
from stratformer.structures.cloud import PointCloud

_LISTS = {"train": "nvs_sem_train.txt", "val": "nvs_sem_val.txt", "test": "sem_test.txt"}
_BENCHMARK = Path("metadata", "semantic_benchmark")
_UNLABELLED = -100


class ScanNetPPDataset(SceneDataset):
    """Scans named by their ids. A class's code is its line in the download's top100.txt, from 0."""

    def __init__(self, root: Any) -> None:
        self.root = existing_root(root, "data/, splits/ and metadata/")
        names, things = (_lines(self.root / _BENCHMARK / name) for name in ("top100.txt", "top100_instance.txt"))
        entries = [{"name": name, "thing": name in things} for name in names]
        self.classes = ClassMap.from_dict({"classes": entries, "ignore": _UNLABELLED})

    def scenes(self, split: str) -> list[Scene]:
        check_split(split)
        assert self.classes is not None
        code_of = {name: code for code, name in enumerate(self.classes.names)}
        table = self.root / _BENCHMARK / "map_benchmark.csv"
        with well_formed(table):
            merged = {row["class"]: row["semantic_map_to"] for row in csv.DictReader(_lines(table))}
        code_of |= {words: code_of.get(name, _UNLABELLED) for words, name in merged.items() if name}
        scans = self.root / ("sem_test" if split == "test" and (self.root / "sem_test").is_dir() else "data")
        names = sorted(_lines(self.root / "splits" / _LISTS[split]))
        return [_Scan(name, scans / name / "scans", {} if split == "test" else code_of) for name in names]


def _lines(path: Path) -> list[str]:
    require(path.is_file(), f"{path} is missing. Download ScanNet++ with its splits and metadata.")
    return [line.strip() for line in path.read_text("utf-8-sig", "replace").splitlines() if line.strip()]


class _Scan(Scene):
    def __init__(self, name: str, folder: Path, code_of: dict[str, int]) -> None:
        files = ["mesh_aligned_0.05.ply", *(["segments.json", "segments_anno.json"] if code_of else [])]
        super().__init__(name, [folder / file for file in files], bool(code_of))
        self._code_of, self.variant = code_of, str(code_of)

    def load(self) -> PointCloud:
        label = instance = None
        if self.labelled:
            with well_formed(self.sources[2]) as text:
                listed = [(group["label"], group["segments"]) for group in json.loads(text)["segGroups"]]
                # Objects may overlap, as a socket does a wall. The smaller one keeps the vertex.
                listed.sort(key=lambda group: -len(group[1]))
                objects = [(self._code_of.get(words, _UNLABELLED), members) for words, members in listed]
            scored = (group for group in objects if group[0] != _UNLABELLED)
            label, instance = paint_objects(read_segments(self.sources[1]), scored, _UNLABELLED)
        return make_cloud(self.sources[0], *read_mesh(self.sources[0]), label=label, instance=instance)
