"""What a call settles before it labels anything: its files, what it may replace, and who neighbours whom."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from stratformer.errors import InputError
from stratformer.inference.labelled_copy import FileOptions, check_destination, is_same_file
from stratformer.inference.predictor import points_bar
from stratformer.settings import require
from stratformer.survey import jobs
from stratformer.survey.footprints import Place, PlaceStore, doubtful_headers, touching
from stratformer.survey.jobs import Job, Outcome, Request
from stratformer.survey.paths import check_adjacent_are_kept, find_inputs, plan_outputs
from stratformer.survey.plans import Plan
from stratformer.survey.records import identity
from stratformer.survey.workers import Workers

_MOST_GROUPS, _LARGEST_GROUP = 64, 256  # of files that are measured in one task
_MOST_FILES_DECODED = 100  # In a larger survey, the headers that agree with each other are believed.


def find_files(
    arguments: list[str], output: Path, adjacent: list[str], options: FileOptions
) -> tuple[dict[Path, Path], list[Path], list[str]]:
    """Each input's output, the other files that may lend margins, and what was wrong with arguments."""
    names, problems = find_inputs(arguments, output, options.columns)
    require(bool(names), " ".join(problems) or "There is no input.")
    lenders, missing = find_inputs(adjacent, output, options.columns)
    require(not missing, f"--adjacent {' '.join(missing)}")
    outputs = plan_outputs(names, output, one_input=len(names) + len(problems) == 1)
    check_adjacent_are_kept(outputs, lenders, options.columns)
    own = {os.path.realpath(path) for pair in outputs.items() for path in pair} if lenders else set()
    return outputs, [path for path in lenders if os.path.realpath(path) not in own], problems


def check_outputs(request: Request, share: list[Job]) -> tuple[list[Job], list[Outcome]]:
    """The jobs that may run, and the others. Unless a run is being continued, one existing output stops them all."""
    allowed, refused = [], []
    for job in share:
        in_place = is_same_file(job.source, job.output)
        try:
            if in_place or job.output.is_dir():
                check_destination(job.source, job.output, True, request.overwrite_input)
            for path in (job.output, *request.products.files(job.output)):
                jobs.check_replaceable(request, job, path)
            allowed.append(job)
        except InputError as error:
            if not request.skip_finished and (request.overwrite_input or not in_place):
                raise
            refused.append(Outcome(job.source, job.output, "failed", error=str(error)))
    return allowed, refused


def find_places(workers: Workers, store: PlaceStore, paths: list[Path], start: float, shown: bool) -> dict[Path, Any]:
    """Fill the store, from the fraction `start` of the paths on. Returns why the others have no place."""
    first, trouble = int(start * len(paths)), {}
    paths = [*paths[first:], *paths[:first]]
    store.refresh(True)
    if len(paths) > _MOST_FILES_DECODED:
        trouble = _measure(workers, store, paths, True, shown)
    doubtful = set(doubtful_headers(store.places))
    for path in doubtful:
        del store.places[path]
    return trouble | _measure(workers, store, [path for path in paths if path not in trouble], False, shown)


def _measure(workers: Workers, store: PlaceStore, paths: list[Path], by_header: bool, shown: bool) -> dict[Path, Any]:
    trouble: dict[Path, Any] = {}
    paths = [path for path in paths if path not in store.places]
    size = min(len(paths) // _MOST_GROUPS + 1, _LARGEST_GROUP)

    def groups(paths: list[Path], size: int) -> Iterator[tuple[list[Path], bool]]:
        for index in range(0, len(paths), size):
            store.refresh(by_header)
            if group := [path for path in paths[index : index + size] if path not in store.places]:
                yield group, by_header

    with points_bar("Finding neighbours", len(paths), shown and bool(paths), unit=" files") as bar:
        while paths:
            suspects = []
            for (group, _), places in workers.map(jobs.measure, groups(paths, size), lambda *_: None):
                if isinstance(places, Exception) and len(group) > 1:
                    suspects += group
                    continue
                places = dict.fromkeys(group, places) if isinstance(places, Exception) else places
                store.add({path: place for path, place in places.items() if isinstance(place, Place)})
                trouble |= {path: place for path, place in places.items() if not isinstance(place, Place)}
                bar.update(len(group))
            paths, size = suspects, 1
    return trouble


def with_neighbours(
    share: list[Job], plan: Plan, places: dict[Path, Place], names: dict[Path, str]
) -> tuple[list[Job], Plan]:
    near = {path: others for path, others in touching(places).items() if others}
    identities = {path: identity(path, places[path].content) for path in near}
    share = [
        replace(
            job,
            neighbours={path: identities[path] for path in near.get(job.source, ())},
            content=places[job.source].content if job.source in places else None,
        )
        for job in share
    ]
    neighbours = {names[path]: [names[other] for other in others] for path, others in near.items()}
    return share, replace(plan, neighbours=neighbours, contents={names[path]: places[path].content for path in near})
