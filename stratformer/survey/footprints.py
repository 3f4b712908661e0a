"""Where each file of a survey lies: measured once, kept in the output folder, and searched through one index."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from statistics import mode

import numpy as np
from scipy.spatial import cKDTree

from stratformer._files import stamp_of
from stratformer.settings import settings
from stratformer.survey.records import HIDDEN, Fingerprint, load, store

_RING = 8
_DEEPEST_PILE = 12  # More files than this on one spot are scenes with an origin each, not epochs of a survey.


@settings()
class Place:
    """A file's content, and its `Footprint`."""

    content: Fingerprint
    points: int
    box: tuple[float, float, float, float] | None
    is_stated: bool = False


@settings()
class _Shard:
    places: dict[str, Place]


class PlaceStore:
    """Places in files that never change, so that the ranks of a launcher, and later runs, share the measuring.

    Args:
        names: each file's path as seen from `folder`.
        frame: stands for all that a place depends on, beside the file.
    """

    def __init__(self, folder: Path, names: Mapping[Path, str], frame: str) -> None:
        self._folder, self._names = folder / HIDDEN / "places" / frame, names
        self._paths = {name: path for path, name in names.items()}
        self._seen: set[Path] = set()
        self.places: dict[Path, Place] = {}

    def refresh(self, stated: bool) -> None:
        """Take up what others have stored. Places from headers count only if `stated`, and yield to measured ones."""
        for file in set(self._folder.glob("*.json")) - self._seen:
            self._seen.add(file)
            for name, place in (load(_Shard, file) or _Shard({})).places.items():
                with suppress(KeyError, OSError):
                    path = self._paths[name]
                    is_wanted = not place.is_stated or (stated and path not in self.places)
                    if is_wanted and stamp_of(path) == place.content.stamp:
                        self.places[path] = place

    def add(self, places: Mapping[Path, Place]) -> None:
        if places:
            self.places.update(places)
            self._seen.add(file := self._folder / f"{uuid.uuid4().hex}.json")
            store(file, _Shard({self._names[path]: place for path, place in places.items()}))


def doubtful_headers(places: Mapping[Path, Place]) -> list[Path]:
    """The files whose stated box does not sit in the survey's grid as most do, with a full ring of neighbours.

    A box that is out of place, too small or too large meets another number of files, and so do those around it.
    """
    counts = {path: len(others) for path, others in touching(places).items()}
    usual = mode([count for count in counts.values() if count >= _RING] or [_RING])
    return [path for path, place in places.items() if place.is_stated and counts.get(path) != usual]


def touching(places: Mapping[Path, Place]) -> dict[Path, list[Path]]:
    """For each file, those whose boxes meet its own."""
    paths = sorted((path for path in places if places[path].box), key=lambda path: (places[path].box, path.name))
    low, high = np.split(np.array([places[path].box for path in paths]).reshape(-1, 4), 2, axis=1)
    centres, sides = (low + high) / 2, high - low
    alone = np.flatnonzero(
        cKDTree(centres).query_ball_point(centres, sides.min(axis=1) / 4, p=np.inf, return_length=True) <= _DEEPEST_PILE
    )
    tree, found = cKDTree(centres[alone]), {index: set() for index in alone.tolist()}  # type: ignore[var-annotated]
    for index in found:
        # Of two boxes that meet, the larger has the other's centre within its own width.
        near = alone[tree.query_ball_point(centres[index], sides[index].max(), p=np.inf)]
        for other in near[((low[near] <= high[index]) & (high[near] >= low[index])).all(axis=1)].tolist():
            found[index].add(other)
            found[other].add(index)
    return {paths[index]: [paths[other] for other in sorted(others - {index})] for index, others in found.items()}
