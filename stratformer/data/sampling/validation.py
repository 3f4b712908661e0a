"""The scenes that are scored during training: the whole val split, or a fixed sample of it if that is too large.

They are copies, so that a file which is replaced during a run does not change what its checkpoints are chosen on.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path

import numpy as np

from stratformer._files import NPY_LOCK
from stratformer.data.frames import unit_factors
from stratformer.data.preprocessing import Preprocessing
from stratformer.data.sources.scenes import Scene
from stratformer.data.store.cache import Cache
from stratformer.data.store.statistics import CHUNK_POINTS, Survey, nearest_rows
from stratformer.errors import InputError
from stratformer.structures.cloud import PointCloud, colour_fields

_MIN_PIECES = 8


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
    total, note = sum(survey.rows for survey in surveys), None
    survey_of = dict(zip(scenes, surveys, strict=True))
    sizes = {scene: survey.rows for scene, survey in survey_of.items()}
    if max_points is not None and total > max_points:
        piece_points = max_points // min(_MIN_PIECES, len(scenes), max_points)
        room, sizes = max_points, {}
        for index in np.random.default_rng(0).permutation(len(scenes)):
            size = min(surveys[index].rows, piece_points)
            if surveys[index].points and size <= room:
                sizes[scenes[index]] = size
                room -= size
        note = (
            f"Validation during training uses a fixed sample: {max_points - room:,} of {total:,} points, from "
            f"{len(sizes)} of {len(scenes)} scenes. `stratformer evaluate split=val` scores all of them."
        )

    def copy(scene: Scene) -> Scene:
        build = partial(_write_copy, scene, survey_of[scene], sizes[scene], preprocessing)
        return _Copy(scene, survey_of[scene], cache.entry(scene, ["copy", sizes[scene]], build), not cache.persistent)

    return Validation(cache.map(copy, [scene for scene in scenes if scene in sizes], "Copying val"), note)


class _Copy(Scene):
    def __init__(self, scene: Scene, survey: Survey, folder: Path, in_memory: bool) -> None:
        super().__init__(scene.name)
        self.content_hash, self.location = survey.content, scene.location
        self._paths = sorted(folder.glob("*.npz"))
        self._clouds = list(map(self._read, self._paths)) if in_memory else None

    def chunks(self, size: int) -> Iterator[PointCloud]:
        yield from self._clouds or map(self._read, self._paths)

    def load(self) -> PointCloud:
        return PointCloud.concatenate(self.chunks(CHUNK_POINTS))

    def _read(self, path: Path) -> PointCloud:
        if not path.exists():
            raise InputError(f"The copy of {self.location} has gone from {path.parent}. Start or resume the run again.")
        with NPY_LOCK, np.load(path) as stored:
            about = json.loads(stored["about"].item())
            fields = {name: stored[f"arr_{position}"] for position, name in enumerate(about["fields"])}
            return PointCloud(stored["xyz"], fields, colour_scale=about["colour_scale"])


def _write_copy(scene: Scene, survey: Survey, size: int, preprocessing: Preprocessing, folder: Path) -> None:
    """Streams a scene, keeping the `size` rows in the narrowest square column around its middle."""

    def nearest(cloud: PointCloud) -> PointCloud:
        middle = np.median(survey.landmarks, axis=0)
        centre = min(np.array(survey.landmarks), key=lambda landmark: float(np.linalg.norm(landmark - middle)))
        xyz = cloud.xyz if preprocessing.rotation is None else cloud.xyz @ preprocessing.rotation.T
        return cloud.select(nearest_rows(xyz, centre, size, column=True))

    chunks: Iterable[PointCloud] = (_plain(part, preprocessing, scene.location) for part in scene.chunks(CHUNK_POINTS))
    if size < survey.rows:
        chunks = [reduce(lambda *parts: nearest(PointCloud.concatenate(parts)), map(nearest, chunks))]
    for number, cloud in enumerate(chunks):
        about = {"fields": list(cloud.fields), "colour_scale": cloud.colour_scale if cloud.has_colour else None}
        np.savez(folder / f"{number:06}.npz", *cloud.fields.values(), xyz=cloud.xyz, about=json.dumps(about))


def _plain(cloud: PointCloud, preprocessing: Preprocessing, source: str) -> PointCloud:
    """The same rows with no need of the file's declarations: in the model's unit, and NaN where they hold nothing."""
    xyz = cloud.xyz * unit_factors(cloud, preprocessing.unit or 1.0, preprocessing.scale, source)
    if "colour" in preprocessing.required_fields:
        xyz[cloud.missing("colour")] = np.nan
    fields = {name: values for name, values in cloud.fields.items() if values.dtype.kind in "biuf"}
    for name in fields.keys() & cloud.no_data.keys() - set(colour_fields(cloud.fields)):
        fields[name] = np.where(cloud.missing(name), np.nan, fields[name].T).T
    return PointCloud(xyz, fields, colour_scale=cloud.colour_scale if cloud.has_colour else None)
