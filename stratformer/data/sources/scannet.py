"""ScanNet v2 (Dai et al., CVPR 2017) and ScanNet200: the raw release, PointGroup's .pth files, or Pointcept's."""

from pathlib import Path
from typing import Any, Literal

import numpy as np

from stratformer.data.sources.files import check_split, codes_of, existing_root, load_torch_file, make_cloud, visible
from stratformer.data.sources.pointcept import PointceptScene
from stratformer.data.sources.scannet_labels import LABEL_SETS, LABEL_TABLE, UNLABELLED
from stratformer.data.sources.scannet_raw import RawScan
from stratformer.data.sources.scenes import Scene, SceneDataset
from stratformer.errors import InputError
from stratformer.settings import checked
from stratformer.structures.cloud import PointCloud

_EXPECTED = "scans/ (the raw release), or train/ and val/ (.pth files or Pointcept's folders)"
_LISTS_URL = "https://github.com/ScanNet/ScanNet/tree/master/Tasks/Benchmark"


class ScanNetDataset(SceneDataset):
    """Scans named like `scene0000_00`, in any of the three layouts, labelled with the benchmark's own ids.

    Args:
        num_classes: 20, or 200 for ScanNet200.
        axis_align: turn raw scans by their `axisAlignment`, as the official ScanNet200 script does.
    """

    @checked
    def __init__(self, root: Any, num_classes: Literal[20, 200] = 20, axis_align: bool = False) -> None:
        self.root, self.label_set, self.axis_align = root, LABEL_SETS[num_classes], axis_align
        self.classes = self.label_set.class_map(None if root is None else Path(root) / LABEL_TABLE)

    def scenes(self, split: str) -> list[Scene]:
        check_split(split)
        root = existing_root(self.root, _EXPECTED)
        if (root / split).is_dir():
            return self._prepared(root / split, labelled=split != "test")
        scans = root / ("scans_test" if split == "test" else "scans")
        if not scans.is_dir():
            raise InputError(f"{root} has neither {scans.name}/ nor {split}/, where ScanNet's {split} split would be.")
        folders = _listed_scans(root, scans, split)
        if self.axis_align and not any((folder / f"{folder.name}.txt").is_file() for folder in folders):
            raise InputError(f"data.dataset.axis_align needs the file type .txt, which {scans} lacks. Download it.")
        return [RawScan(folder, root, self.label_set, split != "test", self.axis_align) for folder in folders]

    def _prepared(self, folder: Path, labelled: bool) -> list[Scene]:
        ids = self.label_set.ids
        if self.axis_align:
            raise InputError(f"data.dataset.axis_align needs the raw release; {folder} holds no alignments.")
        if folders := [scan for scan in visible(folder) if scan.is_dir()]:
            scans = [PointceptScene(scan.name, scan, f"segment{len(ids)}", ids) for scan in folders]
            if labelled and (bare := [scan for scan in scans if not scan.labelled]):
                raise InputError(f"{bare[0].folder} has no segment{len(ids)}.npy. Prepare it again.")
            return list(scans)
        files = visible(folder, "*.pth")
        if not files:
            raise InputError(f"{folder} holds neither .pth files nor scene folders.")
        if labelled and self.label_set != LABEL_SETS[20]:
            raise InputError(f"The .pth files of {folder} have 20 classes. ScanNet200 needs raw or Pointcept's data.")
        return [PthScan(path.stem.removesuffix("_inst_nostuff"), [path], labelled) for path in files]


class PthScan(Scene):
    """A tuple of arrays: coordinates, colour in -1..1 and, outside the test split, training index and instance."""

    def load(self) -> PointCloud:
        (path,) = self.sources
        content = load_torch_file(path)
        if not isinstance(content, (tuple, list)) or len(content) not in ((3, 4) if self.labelled else (2, 3, 4)):
            raise InputError(f"{path} should hold a tuple of coordinates, colour, classes and instances.")
        xyz, colour, *annotations = (np.asarray(part) for part in content)
        fields = dict(zip(("label", "instance"), annotations, strict=False)) if self.labelled else {}
        if self.labelled:
            fields["label"] = codes_of(fields["label"], LABEL_SETS[20].ids, UNLABELLED, path)
        if np.abs(colour).max(initial=0) > 1.001:
            raise InputError(f"{path}: colour runs from {colour.min():g} to {colour.max():g}, outside -1..1.")
        return make_cloud(path, xyz, (colour + 1) * 127.5, **fields)


def _listed_scans(root: Path, scans: Path, split: str) -> list[Path]:
    name = f"scannetv2_{split}.txt"
    lists = [path for path in (root / name, root / "Tasks" / "Benchmark" / name) if path.is_file()]
    if lists:
        folders = [scans / scan for scan in sorted(set(lists[0].read_text("utf-8-sig", "replace").split()))]
    elif split == "test":  # the one split with a folder of its own
        folders = [folder for folder in visible(scans) if folder.is_dir()]
    else:
        raise InputError(
            f"{root / name} is missing. ScanNet's split lists are not part of the download: "
            f"copy scannetv2_train.txt and scannetv2_val.txt from {_LISTS_URL} into {root}."
        )
    if not folders:
        raise InputError(f"The {split} split is empty: {lists[0] if lists else scans} has no scan.")
    if absent := [folder.name for folder in folders if not folder.is_dir()]:
        raise InputError(
            f"{scans} lacks {len(absent)} of the {len(folders)} scans in {lists[0]}, such as {absent[0]}. "
            "Download them, or shorten the list."
        )
    return folders
