"""Labels many files in one call: all that `stratformer predict` does."""

from __future__ import annotations

import json
import os
import sys
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from stratformer._files import PathLike, check_folder, digest
from stratformer.checkpoint.format import checkpoint_hash
from stratformer.checkpoint.shipped import NAMES, locate_checkpoint
from stratformer.inference.labelled_copy import FileOptions
from stratformer.inference.predictor import Predictor, points_bar
from stratformer.launch import launched, process_group
from stratformer.settings import require
from stratformer.survey import jobs
from stratformer.survey.deliveries import check_products, deliver, described
from stratformer.survey.footprints import Place, PlaceStore
from stratformer.survey.jobs import Job, Outcome, Request
from stratformer.survey.planning import check_outputs, find_files, find_places, with_neighbours
from stratformer.survey.plans import Plan, archived_outputs
from stratformer.survey.products import Products
from stratformer.survey.records import relative
from stratformer.survey.workers import ThisProcess, Workers, check_dask, start_workers


def predict_files(
    checkpoint: str | Path,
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

    def spelt(path: Path) -> Path:  # The workers of a cluster started in other folders.
        return path.absolute() if scheduler else path

    options, products = _take(FileOptions, settings), _take(Products, settings)
    arguments, output = _several(inputs), spelt(Path(output).expanduser())
    outputs, lenders, problems = find_files(arguments, output, _several(adjacent), options)
    outputs, lenders = {spelt(source): path for source, path in outputs.items()}, list(map(spelt, lenders))
    folder = output.parent if any(output not in path.parents for path in outputs.values()) else output
    for parent in dict.fromkeys([folder, *(path.parent for path in outputs.values())]):
        check_folder(parent)
    devices = min(devices, len(outputs)) if launch.world_size == 1 else 1
    if on_dask := devices > 1 or bool(scheduler):
        check_dask()
    # Hashed first: if a training replaces the file in between, outputs are stale and never wrongly finished.
    model = checkpoint_hash(checkpoint) if locate_checkpoint(checkpoint).is_file() else None
    here: dict[str, Any] = {**settings, "device": "cpu"} if on_dask else settings  # The GPUs are the workers'.
    predictor = Predictor(checkpoint, **here)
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
    own = set(list(outputs)[launch.rank :: launch.world_size])
    # For products the ranks wait for each other, so all of them must refuse a call or none.
    share, refusals = check_outputs(request, [Job(*pair) for pair in outputs.items() if products or pair[0] in own])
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
    share = [job for job in share if job.source in own]
    names = {path: relative(path, folder) for path in [*outputs, *lenders]}
    plan = Plan(
        [relative(Path(os.path.expanduser(argument)), folder) for argument in arguments],
        relative(output, folder) if folder != output else ".",
        request.checkpoint if shipped else f"./{relative(Path(checkpoint), folder)}",
        request.recipe,
        described(products),
        {destination.relative_to(folder).as_posix(): names[source] for source, destination in outputs.items()},
        table=relative(products.objects, folder) if products.objects else None,
    )
    archived = archived_outputs(folder, plan) if skip_finished else []
    names |= {path: relative(path, folder) for path in archived}
    needed = [plan.save(folder), *([] if shipped else [Path(request.checkpoint)])]
    needed += [*{path.parent: path for path in names if path.exists()}.values()][:100]
    ranks = process_group() if products else nullcontext()
    with ranks, start_workers(request, predictor, devices, scheduler, needed) as workers:
        frame = digest([request.recipe[key] for key in ("model", "scale", "up", "columns")])
        store, start = PlaceStore(folder, names, frame), launch.rank / launch.world_size
        trouble = find_places(workers, store, list(names), start, progress) if len(names) > 1 else {}
        for path in filter(trouble.get, lenders):
            warnings.warn(f"No margin is borrowed from {path}. {trouble[path]}", stacklevel=2)
        share, plan = with_neighbours(share, plan, store.places, names)
        plan.save(folder)
        for outcome in _label(workers, request, share, store.places, trouble, progress):
            announce(outcome)
        if products:
            failed = {outcome.source for outcome in outcomes if outcome.state == "failed"}
            labelled = [job for job in share if job.source not in failed]
            kept = {outcome.source: outcome.output for outcome in refusals if outcome.output}
            kept |= {output: output for output in archived}
            for outcome in deliver(workers, request, labelled, kept, len(outputs) + len(problems), progress):
                outcomes[:] = [other for other in outcomes if other.source != outcome.source]
                announce(outcome)
    return outcomes


def _take(kind: Any, settings: dict[str, Any]) -> Any:
    return kind(**{key.name: settings.pop(key.name) for key in fields(kind) if key.name in settings})


def _several(paths: PathLike | Sequence[PathLike]) -> list[str]:
    return [os.fspath(path) for path in ([paths] if isinstance(paths, (str, os.PathLike)) else paths)]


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
    if not isinstance(workers, ThisProcess):  # A large file at the end would keep all other workers waiting.
        left.sort(key=lambda job: -totals[job.source])
    counted = dict.fromkeys(totals, 0)
    with points_bar(None, sum(totals.values()), shown and bool(left)) as bar:

        def advance(job: Job, done: int, total: int) -> None:
            if total:
                bar.total = (bar.total or 0) + total - totals[job.source]
                bar.update(done - counted[job.source])
                totals[job.source], counted[job.source] = total, done

        for job, outcome in workers.map(jobs.label, left, advance):
            advance(job, totals[job.source], totals[job.source])
            yield jobs.failure(job, outcome) if isinstance(outcome, Exception) else outcome
