"""Rewrites a training scene of any size as small columns of points, in bounded memory, so that crops read little."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from stratformer.data.classes import ClassMap
from stratformer.data.points import ANNOTATIONS, Points
from stratformer.data.preprocessing import Preprocessing
from stratformer.data.sources.scenes import Scene
from stratformer.data.store.statistics import CHUNK_POINTS, Survey, point_spacing

POINTS_FILE, BLOCKS_FILE, SURVEY_FILE = "points.bin", "blocks.npz", "survey.json"
_ADDED_FILE, _ADDED = "content.json", ("content", "sketch", "side", "has_no_data")  # not in the earliest copies
_PART_POINTS = 1_000_000
_BLOCK_POINTS = 2048
_PLANNING_STRIDE = 256
# Training takes one random point per voxel, so more than this would only make crops of dense scans slow to read.
_MAX_POINTS_PER_VOXEL = 16
_ATTRIBUTE = "attribute:"


def write_survey(scene: Scene, preprocessing: Preprocessing, classes: ClassMap | None, folder: Path) -> None:
    """Checks every row of a scene and keeps only the summary."""
    _save_survey(_surveyed(scene, preprocessing, classes), folder)


def read_survey(folder: Path) -> Survey:
    first, added = (json.loads((folder / name).read_bytes()) for name in (SURVEY_FILE, _ADDED_FILE))
    return Survey(**first, **added)


def upgrade_blocks(scene: Scene, preprocessing: Preprocessing, classes: ClassMap, folder: Path) -> bool:
    """Completes a copy that has no content hash yet. False if the scene now reads differently, as with other units."""
    survey = _surveyed(scene, preprocessing, classes)
    first, added = _in_two_parts(survey)
    if survey.has_no_data or first != json.loads((folder / SURVEY_FILE).read_bytes()):
        return False
    (folder / _ADDED_FILE).write_text(json.dumps(added), encoding="utf-8")
    return True


def write_blocks(scene: Scene, preprocessing: Preprocessing, classes: ClassMap, folder: Path) -> None:
    """Checks every row of a scene and writes its survey, its points block after block, and an index of the blocks."""
    survey, spill = Survey(), folder / "unsorted"
    glimpses = []
    with spill.open("wb") as stream:
        for points in survey.read(scene, preprocessing, classes):
            records = to_records(points)
            stream.write(_bytes(records))
            glimpses.append(records[::_PLANNING_STRIDE].copy())
    _save_survey(survey, folder)
    if not survey.points:
        spill.unlink()
        return
    glimpse, anchor = np.concatenate(glimpses), np.array(survey.low["xyz"])
    index, spacings = [], []
    lookups = preprocessing.fit(lambda: (part["xyz"] for part in _spilled(spill, glimpse.dtype)), anchor)
    with (folder / POINTS_FILE).open("wb") as stream:
        for part in _parts(spill, glimpse, survey.points, preprocessing, anchor):
            spacings.append(point_spacing(part["xyz"]))
            points = Points(part["xyz"].copy())
            if lookups:
                points = preprocessing.add_fitted(from_records(part), lookups)
                part = to_records(points)
            for block, voxels in _blocks(part, points, preprocessing, anchor):
                stream.write(_bytes(block))
                index.append(_describe(block, voxels, len(classes)))
    columns: dict[str, Any] = {name: np.array([row[name] for row in index]) for name in index[0]}
    np.savez(folder / BLOCKS_FILE, layout=part[:0], spacing=np.median(spacings), **columns)


def to_records(points: Points) -> np.ndarray:
    """Packs points into one structured array, so that a block is one run of bytes."""
    assert points.labels is not None
    columns = {"xyz": points.xyz, **{_ATTRIBUTE + name: values for name, values in points.attributes.items()}}
    columns |= {name: getattr(points, name) for name in ANNOTATIONS if getattr(points, name) is not None}
    columns["labels"] = points.labels.astype(np.int32)
    records = np.empty(len(points), [(name, values.dtype, values.shape[1:]) for name, values in columns.items()])
    for name, values in columns.items():
        records[name] = values
    return records


def from_records(records: np.ndarray) -> Points:
    points = Points(records["xyz"].copy())
    for name in records.dtype.names or ():
        if name in ANNOTATIONS:
            setattr(points, name, records[name].astype(np.int64))
        elif name != "xyz":
            points.attributes[name.removeprefix(_ATTRIBUTE)] = records[name].copy()
    return points


def _bytes(records: np.ndarray) -> memoryview:
    return records.view(np.uint8).data


class _Partition:
    """Cuts the plane into strips, and the strips into boxes, that hold about equal shares of the given cells [n, 2]."""

    def __init__(self, cells: np.ndarray, boxes: int) -> None:
        width, depth = np.ptp(np.quantile(cells, [0.02, 0.98], axis=0), axis=0) + 1
        strips = min(boxes, max(1, round(math.sqrt(boxes * width / depth))))
        self._per_strip = -(-boxes // strips)
        self._x_cuts = _cuts(cells[:, 0], strips)
        strip_of_cell = np.searchsorted(self._x_cuts, cells[:, 0])
        self._y_cuts = [_cuts(cells[rows, 1], self._per_strip) for _, rows in _groups(strip_of_cell)]

    def split(self, cells: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the number and the rows of each box that holds some of ``cells``."""
        for strip, rows in _groups(np.searchsorted(self._x_cuts, cells[:, 0])):
            for box, within in _groups(np.searchsorted(self._y_cuts[strip], cells[rows, 1])):
                yield strip * self._per_strip + box, rows[within]


def _cuts(values: np.ndarray, pieces: int) -> np.ndarray:
    """Inclusive upper ends of all pieces but the last. No piece is empty."""
    ordered = np.sort(values)
    cuts = np.unique(ordered[np.arange(1, pieces) * len(values) // pieces])
    return cuts[cuts < ordered[-1]]


def _groups(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    order = np.argsort(keys.astype(np.min_scalar_type(keys.max())), kind="stable")  # narrow keys get a radix sort
    for key, rows in enumerate(np.split(order, np.cumsum(np.bincount(keys))[:-1])):
        if len(rows):
            yield key, rows


def _spilled(path: Path, dtype: np.dtype) -> Iterator[np.ndarray]:
    with path.open("rb") as stream:
        while len(records := np.fromfile(stream, dtype, CHUNK_POINTS)):
            yield records


def _parts(
    spill: Path, glimpse: np.ndarray, count: int, preprocessing: Preprocessing, anchor: np.ndarray
) -> Iterator[np.ndarray]:
    """Sorts the spilled records into files by area, then loads and deletes one after another."""
    paths = {spill}
    if count > _PART_POINTS:
        partition = _Partition(preprocessing.columns(glimpse["xyz"], anchor), -(-count // _PART_POINTS))
        paths = set()
        for records in _spilled(spill, glimpse.dtype):
            for box, rows in partition.split(preprocessing.columns(records["xyz"], anchor)):
                paths.add(path := spill.with_name(f"part{box:06}"))
                with path.open("ab") as stream:
                    stream.write(_bytes(records.take(rows)))
        spill.unlink()
    for path in sorted(paths):
        records = np.fromfile(path, glimpse.dtype)
        path.unlink()
        yield records


def _blocks(
    part: np.ndarray, points: Points, preprocessing: Preprocessing, anchor: np.ndarray
) -> Iterator[tuple[np.ndarray, int]]:
    """Yields each block's records and its number of voxels."""
    first_rows, voxel_of_point = preprocessing.sample_voxels(points, anchor)
    opens_voxel = np.zeros(len(part), dtype=bool)
    opens_voxel[first_rows] = True
    kept = np.flatnonzero(_within_cap(voxel_of_point, opens_voxel))
    cells = preprocessing.columns(part["xyz"], anchor)[kept]
    for _, rows in _Partition(cells, -(-len(kept) // _BLOCK_POINTS)).split(cells):
        yield part.take(kept[rows]), int(opens_voxel[kept[rows]].sum())


def _within_cap(voxel_of_point: np.ndarray, opens_voxel: np.ndarray) -> np.ndarray:
    """Keeps each voxel's first point, and its others with a chance that leaves about the cap."""
    others = np.bincount(voxel_of_point)[voxel_of_point] - 1
    return opens_voxel | (np.random.default_rng(len(others)).random(len(others)) * others < _MAX_POINTS_PER_VOXEL - 1)


def _describe(block: np.ndarray, voxels: int, num_classes: int) -> dict[str, object]:
    x, y = block["xyz"].T[:2]
    return {
        "points": len(block),
        "voxels": voxels,
        "low": (x.min(), y.min()),
        "high": (x.max(), y.max()),
        "label_counts": np.bincount(block["labels"][block["labels"] >= 0], minlength=num_classes).astype(np.int32),
    }


def _surveyed(scene: Scene, preprocessing: Preprocessing, classes: ClassMap | None) -> Survey:
    survey = Survey()
    for _ in survey.read(scene, preprocessing, classes):
        pass
    return survey


def _in_two_parts(survey: Survey) -> tuple[dict[str, Any], dict[str, Any]]:
    first = asdict(survey)
    return first, {name: first.pop(name) for name in _ADDED}


def _save_survey(survey: Survey, folder: Path) -> None:
    for name, part in zip((SURVEY_FILE, _ADDED_FILE), _in_two_parts(survey), strict=True):
        (folder / name).write_text(json.dumps(part), encoding="utf-8")
