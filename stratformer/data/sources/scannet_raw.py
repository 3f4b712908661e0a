"""A scan of the raw ScanNet release: a mesh, its segments, and the objects that annotators made of them."""

import json
import re
from pathlib import Path

import numpy as np

from stratformer.data.sources.files import make_cloud, paint_objects, read_mesh, read_segments, well_formed
from stratformer.data.sources.scannet_labels import LABEL_TABLE, UNLABELLED, LabelSet
from stratformer.data.sources.scenes import Scene
from stratformer.errors import InputError
from stratformer.io import read_cloud
from stratformer.settings import require
from stratformer.structures.cloud import PointCloud

# Exact names: the files of the dense mesh differ from these only by a missing "_2" or an added "_vh_clean".
_SUFFIXES = {
    "mesh": "_vh_clean_2.ply",
    "label_mesh": "_vh_clean_2.labels.ply",
    "segments": "_vh_clean_2.0.010000.segs.json",
    "objects": ".aggregation.json",
    "info": ".txt",
}


class RawScan(Scene):
    """The vertices of a scan's mesh, with whatever the downloaded file types allow.

    Labels and instances come from the objects. The label mesh, which is wrong in some scenes, has no instances and
    only the 20 classes, is the fallback. The segments become the field `superpoint`.
    """

    def __init__(self, folder: Path, root: Path, label_set: LabelSet, labelled: bool, axis_align: bool) -> None:
        paths = {role: folder / f"{folder.name}{suffix}" for role, suffix in _SUFFIXES.items()}
        paths["table"] = root / LABEL_TABLE
        roles = ["mesh", *(_label_roles(paths, label_set) if labelled else [])]
        roles += [role for role in ["segments", *(["info"] if axis_align else [])] if paths[role].is_file()]
        require(paths["mesh"].is_file(), f"{paths['mesh']} is missing. Download the file type {_SUFFIXES['mesh']}.")
        self.folder, self.location, self.label_set, self.variant = folder, str(folder), label_set, label_set.column
        self.paths = {role: paths[role] for role in roles}
        super().__init__(folder.name, list(self.paths.values()), labelled)

    def load(self) -> PointCloud:
        (xyz, colour), label, instance, segments = read_mesh(self.paths["mesh"]), None, None, None
        if "segments" in self.paths:
            segments = read_segments(self.paths["segments"])
            if "objects" in self.paths:
                label, instance = paint_objects(segments, self._objects(), UNLABELLED)
        if "label_mesh" in self.paths:
            label = self._mesh_labels()
        if "info" in self.paths:
            matrix = _alignment(self.paths["info"])
            xyz = xyz @ matrix[:3, :3].T + matrix[:3, 3]
        return make_cloud(self.folder, xyz, colour, superpoint=segments, label=label, instance=instance)

    def _objects(self) -> list[tuple[int, frozenset[int]]]:
        id_of_words = self.label_set.id_of_words(self.paths["table"])
        with well_formed(self.paths["objects"]) as text:
            listed = [(group["label"], frozenset(group["segments"])) for group in json.loads(text)["segGroups"]]
        # scene0217_00 lists every object twice; the first copy counts.
        return [(id_of_words.get(words, UNLABELLED), members) for words, members in dict.fromkeys(listed)]

    def _mesh_labels(self) -> np.ndarray:
        fields = read_cloud(self.paths["label_mesh"]).fields
        if "label" not in fields:
            raise InputError(f"{self.paths['label_mesh']} has no field 'label'. Download it again.")
        return np.where(np.isin(fields["label"], self.label_set.ids), fields["label"], UNLABELLED)


def _label_roles(paths: dict[str, Path], label_set: LabelSet) -> list[str]:
    roles = ["segments", "objects", "table"]
    missing = [str(paths[role]) for role in roles if not paths[role].is_file()]
    if not missing:
        return roles
    if label_set.column == "nyu40id" and paths["label_mesh"].is_file():
        return ["label_mesh"]
    raise InputError(f"The labels of {paths['mesh'].parent.name} need {' and '.join(missing)}, from the same download.")


def _alignment(path: Path) -> np.ndarray:
    with well_formed(path) as text:
        line = re.search(rb"^axisAlignment\s*=(.*)$", text, re.MULTILINE)
        return np.eye(4) if line is None else np.array([float(value) for value in line[1].split()]).reshape(4, 4)
