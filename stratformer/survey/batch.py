"""Labels many files in one call: all that `stratformer predict` does."""

from __future__ import annotations

import json
import os
import sys
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from stratformer._files import PathLike, check_folder
from stratformer.checkpoint.format import checkpoint_hash
from stratformer.checkpoint.shipped import NAMES
from stratformer.errors import InputError
from stratformer.inference.labelled_copy import FileOptions, check_destination, is_same_file
from stratformer.inference.predictor import Predictor, points_bar
from stratformer.launch import launched
from stratformer.settings import require
from stratformer.survey import jobs
from stratformer.survey.deliveries import check_products, deliver, described
from stratformer.survey.footprints import Place, PlaceStore, touching
from stratformer.survey.jobs import Job, Outcome, Request
from stratformer.survey.paths import check_adjacent_are_kept, find_inputs, plan_outputs
from stratformer.survey.plans import Plan
from stratformer.survey.products import Products
from stratformer.survey.records import digest, identity, relative
from stratformer.survey.workers import Workers, check_dask, start_workers

_MOST_GROUPS, _LARGEST_GROUP = 64, 256  # of files that are measured in one task


def predict_files(
    checkpoint: PathLike,
    inputs: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    adjacent: Sequence[PathLike] = (),
    overwrite: bool = False,
    overwrite_input: bool = False,
    skip_finished: bool = False,
    devices: int = 1,
    scheduler: str | None = None,
    progress: bool = False,
    on_outcome: Callable[[Outcome], object] | None = None,
    **settings: Any,
) -> list[Outcome]:
    """Label files, folders and patterns. A bad input gives a failed outcome, and the others are finished.

    Args:
        output: a folder, or for one input a file with a known extension.
        adjacent: files, folders or patterns that may lend margins, as the inputs do.
        skip_finished: keep what was made from the same input, model, options and neighbours; redo our other outputs.
        devices, scheduler: a number of local Dask workers, or the address of a cluster.
        on_outcome: is told of each input as soon as it is done.
        settings: those of `Predictor`, `FileOptions` and `Products`.
    """
    launch = launched()
    require(isinstance(devices, int) and devices > 0, f"The number of devices must be 1 or more, not {devices!r}.")
    require(devices == 1 or not scheduler, "A cluster has its own workers: give either --devices or --scheduler.")
    require(launch.world_size == 1 or not scheduler, "With --scheduler, start one process, not a launcher's ranks.")

    def spelt(path: PathLike) -> str:  # The workers of a cluster started in other folders.
        return os.path.join(os.getcwd(), os.path.expanduser(path)) if scheduler else os.fspath(path)

    if settings.get("objects"):
        settings["objects"] = spelt(os.path.expanduser(settings["objects"]))
    options, products = _take(FileOptions, settings), _take(Products, settings)
    advice = "Products need all labels first. Make them afterwards with --skip-finished, or use --devices."
    require(launch.world_size == 1 or not products, advice)
    arguments, output = [spelt(path) for path in _several(inputs)], Path(spelt(os.path.expanduser(output)))
    outputs, lenders, problems = _find_files(arguments, output, [spelt(path) for path in _several(adjacent)], options)
    folder = output.parent if any(output not in path.parents for path in outputs.values()) else output
    for parent in dict.fromkeys([folder, *(path.parent for path in outputs.values())]):
        check_folder(parent)
    devices = min(devices, len(outputs)) if launch.world_size == 1 else 1
    if on_dask := devices > 1 or bool(scheduler):
        check_dask()
    model = checkpoint_hash(checkpoint)
    predictor = Predictor(checkpoint, **settings | ({"device": "cpu"} if on_dask else {}))
    shipped = isinstance(checkpoint, str) and checkpoint in NAMES
    request = Request(
        str(checkpoint) if shipped else os.path.join(os.getcwd(), checkpoint),
        settings,
        options,
        products,
        json.loads(json.dumps({"model": model, **predictor.settings, **asdict(options)})),
        uuid.uuid4().hex,
        overwrite,
        overwrite_input,
        skip_finished,
        (os.getcwd(), *sys.path[:1]) if settings.get("allow_import") else (),
    )
    share = [Job(*pair) for pair in list(outputs.items())[launch.rank :: launch.world_size]]
    share, refusals = _check_outputs(request, share)
    if products:
        check_products(request, predictor, share)
    outcomes: list[Outcome] = []

    def announce(outcome: Outcome) -> None:
        outcomes.append(outcome)
        if on_outcome is not None:
            on_outcome(outcome)

    for outcome in [*(Outcome(output, None, "failed", error=problem) for problem in problems), *refusals]:
        announce(outcome)
    if not share:
        return outcomes
    names = {path: relative(path, folder) for path in [*outputs, *lenders]}
    plan = Plan(
        [relative(Path(os.path.expanduser(argument)), folder) for argument in arguments],
        relative(output, folder) if folder != output else ".",
        request.checkpoint if shipped else f"./{relative(Path(checkpoint), folder)}",
        request.recipe,
        described(products),
        {destination.relative_to(folder).as_posix(): names[source] for source, destination in outputs.items()},
    )
    needed = [plan.save(folder), *([] if shipped else [Path(request.checkpoint)])]
    needed += [*{path.parent: path for path in names if path.exists()}.values()][:100]
    with start_workers(request, predictor, devices, scheduler, needed) as workers:
        store = PlaceStore(folder, names, digest([request.recipe[key] for key in ("model", "scale", "up", "columns")]))
        trouble = (
            _measure(workers, store, list(names), launch.rank / launch.world_size, progress) if len(names) > 1 else {}
        )
        for path in filter(trouble.get, lenders):
            warnings.warn(f"No margin is borrowed from {path}. {trouble[path]}", stacklevel=2)
        share, plan = _with_neighbours(share, plan, store.places, names)
        plan.save(folder)
        for outcome in _label(workers, request, share, store.places, trouble, progress):
            announce(outcome)
        if products:
            failed = {outcome.source for outcome in outcomes if outcome.state == "failed"}
            labelled = [job for job in share if job.source not in failed]
            for outcome in deliver(workers, request, labelled, not failed, progress):
                outcomes[:] = [other for other in outcomes if other.source != outcome.source]
                announce(outcome)
    return outcomes


def _take(kind: Any, settings: dict[str, Any]) -> Any:
    return kind(**{key.name: settings.pop(key.name) for key in fields(kind) if key.name in settings})


def _several(paths: PathLike | Sequence[PathLike]) -> Sequence[PathLike]:
    return [paths] if isinstance(paths, (str, os.PathLike)) else paths


def _find_files(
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


def _check_outputs(request: Request, share: list[Job]) -> tuple[list[Job], list[Outcome]]:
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


def _measure(workers: Workers, store: PlaceStore, paths: list[Path], start: float, shown: bool) -> dict[Path, Any]:
    """Fill the store, from the fraction `start` of the paths on. Returns why the others have no place."""
    first, size = int(start * len(paths)), min(len(paths) // _MOST_GROUPS + 1, _LARGEST_GROUP)
    paths, trouble = [*paths[first:], *paths[:first]], {}

    def groups(paths: list[Path], size: int) -> Iterator[list[Path]]:
        for index in range(0, len(paths), size):
            store.refresh()
            if group := [path for path in paths[index : index + size] if path not in store.places]:
                yield group

    with points_bar("Finding neighbours", len(paths), shown, unit=" files") as bar:
        while paths:
            suspects = []
            for group, places in workers.map(jobs.measure, groups(paths, size), lambda *_: None):
                if isinstance(places, Exception) and len(group) > 1:
                    suspects += group
                    continue
                places = dict.fromkeys(group, places) if isinstance(places, Exception) else places
                store.add({path: place for path, place in places.items() if isinstance(place, Place)})
                trouble |= {path: place for path, place in places.items() if not isinstance(place, Place)}
                bar.update(len(store.places) + len(trouble) - bar.n)
            paths, size = suspects, 1
    return trouble


def _with_neighbours(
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


def _label(
    workers: Workers,
    request: Request,
    share: list[Job],
    places: dict[Path, Place],
    trouble: dict[Path, Any],
    shown: bool,
) -> Iterator[Outcome]:
    left = []
    for job in share:
        if isinstance(trouble.get(job.source), Exception):  # It has killed enough workers already.
            yield jobs.failure(job, trouble[job.source])
        elif request.skip_finished and job.source not in trouble and (finished := jobs.finished_outcome(request, job)):
            yield finished
        else:
            left.append(job)
    totals = {job.source: places[job.source].points if job.source in places else 0 for job in left}
    counted = dict.fromkeys(totals, 0)
    with points_bar(None, sum(totals.values()), shown and bool(left)) as bar:

        def advance(job: Job, done: int, total: int) -> None:
            if total:
                bar.total += total - totals[job.source]
                bar.update(done - counted[job.source])
                totals[job.source], counted[job.source] = total, done

        for job, outcome in workers.map(jobs.label, left, advance):
            advance(job, totals[job.source], totals[job.source])
            yield jobs.failure(job, outcome) if isinstance(outcome, Exception) else outcome
