"""S3DIS (Armeni et al., CVPR 2016): the raw release, the usual flat folder of arrays, or Pointcept's folders."""

import logging
import re
from pathlib import Path
from typing import Any, Literal

from stratformer.data.classes import ClassMap
from stratformer.data.sources.files import check_split, existing_root, load_array, make_cloud, visible
from stratformer.data.sources.pointcept import COORDINATES, PointceptScene
from stratformer.data.sources.s3dis_raw import CLASS_NAMES, RawRoom
from stratformer.data.sources.scenes import Scene, SceneDataset
from stratformer.errors import InputError
from stratformer.settings import checked
from stratformer.structures.cloud import PointCloud

log = logging.getLogger(__name__)

ROOM_COUNTS = {1: 44, 2: 40, 3: 23, 4: 49, 5: 68, 6: 48}
_DOWNLOADED_FOLDERS = ("Stanford3dDataset_v1.2_Aligned_Version", "Stanford3dDataset_v1.2", "stanford_indoor3d")
_EXPECTED = "Area_1 to Area_6, or files such as Area_1_office_1.npy"


class S3DISDataset(SceneDataset):
    """Rooms named like `Area_5/office_1`, in any of the three layouts.

    Args:
        test_area: the area held out. It is both "val" and "test", as the benchmark has no validation set.
    """

    classes = ClassMap.from_dict({"classes": [{"name": name, "thing": True} for name in CLASS_NAMES]})
    val_is_test = True

    @checked
    def __init__(self, root: Any, test_area: Literal[1, 2, 3, 4, 5, 6] = 5) -> None:
        self.root, self.test_area = root, test_area

    def scenes(self, split: str) -> list[Scene]:
        check_split(split)
        folder = self._folder_of_areas()
        areas = [area for area in ROOM_COUNTS if (area == self.test_area) != (split == "train")]
        rooms = {area: _rooms(folder, area) for area in areas}
        if not any(rooms.values()):
            raise InputError(f"{folder} has no room of Area {' or '.join(map(str, areas))}, the {split} split.")
        counts = [
            f"Area {area} has {len(found)} rooms instead of {ROOM_COUNTS[area]}"
            for area, found in rooms.items()
            if len(found) != ROOM_COUNTS[area]
        ]
        if counts:  # The usual converter drops a damaged room, Area_5_hallway_6, without a word.
            log.warning("%s: %s. Scores will not compare with published ones.", folder, ", ".join(counts))
        return [room for found in rooms.values() for room in found]

    def _folder_of_areas(self) -> Path:
        root = existing_root(self.root, _EXPECTED)
        for folder in (root, *(root / name for name in _DOWNLOADED_FOLDERS)):
            if visible(folder, "Area_[1-6]*"):
                return folder
        raise InputError(f"{root} does not look like S3DIS: it should hold {_EXPECTED}.")


class ArrayRoom(Scene):
    """A file [N, 7] of x, y, z, red, green, blue and class. It has no instances."""

    def load(self) -> PointCloud:
        (path,) = self.sources
        table = load_array(path)
        if table.shape[1:] != (7,):
            raise InputError(f"{path} has the shape {list(table.shape)}, not [N, 7]: x, y, z, r, g, b and class.")
        return make_cloud(path, table[:, :3], table[:, 3:6], label=table[:, 6])


def _rooms(root: Path, area: int) -> list[Scene]:
    name = f"Area_{area}"
    if not (root / name).is_dir():
        files = visible(root, f"{name}_*.npy")
        return [ArrayRoom(re.sub(f"^{name}_", f"{name}/", path.stem), [path]) for path in files]
    return [
        (PointceptScene if (folder / COORDINATES).is_file() else RawRoom)(f"{name}/{folder.name}", folder)
        for folder in visible(root / name)
        if folder.is_dir()
    ]
