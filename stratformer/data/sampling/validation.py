"""The scenes that are scored during training: the whole val split, or a fixed sample of it if that is too large."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from stratformer.data.preprocessing import Preprocessing
from stratformer.data.sources.scenes import Scene
from stratformer.data.store.cache import Cache
from stratformer.data.store.statistics import CHUNK_POINTS, Survey, nearest_rows
from stratformer.structures.cloud import PointCloud

_MIN_PIECES = 8
_PIECE_FILE = "piece.npz"


@dataclass(frozen=True)
class Validation:
    """Scenes to score, and a sentence for logs and metrics.json if they are only a sample."""

    scenes: list[Scene]
    note: str | None = None


def choose_validation(
    scenes: Sequence[Scene],
    surveys: Sequence[Survey],
    max_points: int | None,
    preprocessing: Preprocessing,
    cache: Cache,
) -> Validation:
    """Returns at most ``max_points`` rows: whole scenes, and compact pieces of large ones. It depends on no seed."""
    total = sum(survey.rows for survey in surveys)
    if max_points is None or total <= max_points:
        return Validation(list(scenes))
    rng = np.random.default_rng(0)
    piece_points = max_points // min(_MIN_PIECES, len(scenes), max_points)
    room, chosen = max_points, {}
    for index in rng.permutation(len(scenes)):
        size = min(surveys[index].rows, piece_points)
        if surveys[index].points and size <= room:
            chosen[scenes[index]] = size, surveys[index]
            room -= size

    def piece(scene: Scene) -> Scene:
        size, survey = chosen[scene]
        if size == survey.rows:
            return scene
        middle = np.median(survey.landmarks, axis=0)
        centre = min(np.array(survey.landmarks), key=lambda landmark: float(np.linalg.norm(landmark - middle)))
        folder = cache.entry(scene, ["piece", size], partial(_write_piece, scene, centre, size, preprocessing))
        return _Piece(scene.name, folder / _PIECE_FILE, in_memory=not cache.persistent)

    note = (
        f"Validation during training uses a fixed sample: {max_points - room:,} of {total:,} points, from "
        f"{len(chosen)} of {len(scenes)} scenes. `stratformer evaluate split=val` scores all of them."
    )
    return Validation(cache.map(piece, [scene for scene in scenes if scene in chosen], "Sampling val"), note)


class _Piece(Scene):
    def __init__(self, name: str, path: Path, in_memory: bool) -> None:
        super().__init__(name, [] if in_memory else [path])
        self._path = path
        self._cloud = _read_piece(path) if in_memory else None

    def load(self) -> PointCloud:
        return _read_piece(self._path) if self._cloud is None else self._cloud


def _write_piece(scene: Scene, centre: np.ndarray, size: int, preprocessing: Preprocessing, folder: Path) -> None:
    """Streams a scene, keeping the ``size`` rows in the narrowest square column around ``centre``."""

    def nearest(cloud: PointCloud) -> PointCloud:
        xyz = cloud.xyz if preprocessing.rotation is None else cloud.xyz @ preprocessing.rotation.T
        return cloud.select(nearest_rows(xyz, centre, size, column=True))

    kept: list[PointCloud] = []
    for chunk in scene.chunks(CHUNK_POINTS):
        kept = [nearest(PointCloud.concatenate([*kept, nearest(chunk)]))]
    (cloud,) = kept
    fields = {name: values for name, values in cloud.fields.items() if values.dtype.kind in "biuf"}
    about = {"fields": list(fields), "colour_scale": cloud.colour_scale if cloud.has_colour else None}
    np.savez(folder / _PIECE_FILE, *fields.values(), xyz=cloud.xyz, about=json.dumps(about))


def _read_piece(path: Path) -> PointCloud:
    with np.load(path) as stored:
        about = json.loads(stored["about"].item())
        fields = {name: stored[f"arr_{position}"] for position, name in enumerate(about["fields"])}
        return PointCloud(stored["xyz"], fields, colour_scale=about["colour_scale"])
