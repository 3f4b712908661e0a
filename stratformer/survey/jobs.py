"""The work on one file. It is the same in this process and on a worker of a cluster."""

from __future__ import annotations

import os
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from stratformer._files import stamp_of
from stratformer.errors import InputError
from stratformer.inference.labelled_copy import FileOptions, is_same_file
from stratformer.inference.predictor import Predictor, Progress
from stratformer.survey.footprints import Place
from stratformer.survey.products import Products
from stratformer.survey.records import Fingerprint, ObjectScores, Record, Summary, hidden, identity, relative, store


@dataclass(frozen=True)
class Request:
    """What all jobs of a call share. `settings` are the keywords of `Predictor`; see `Record` for the others."""

    checkpoint: str
    settings: dict[str, Any]
    options: FileOptions
    products: Products
    recipe: dict[str, Any]
    run: str
    overwrite: bool
    overwrite_input: bool
    skip_finished: bool
    import_from: tuple[str, ...] = ()


@dataclass(frozen=True)
class Job:
    """An input, its output, and the `identity` of each file that may lend it a margin."""

    source: Path
    output: Path
    neighbours: dict[Path, str] = field(default_factory=dict)
    content: Fingerprint | None = None


@dataclass(frozen=True)
class Outcome:
    """What became of an input. `error` names it, and `trace` is there if the error looks like a bug."""

    source: Path
    output: Path | None
    state: Literal["labelled", "skipped", "failed"]
    summary: Summary | None = None
    seconds: float = 0.0
    error: str = ""
    trace: str = ""


Task = Callable[[Request, Predictor, Any, Progress], Any]


class _FinishedMeanwhileError(Exception):
    """Another run has written the very output that we were about to."""


def measure(
    request: Request, predictor: Predictor, work: tuple[Sequence[Path], bool], report: Progress
) -> dict[Path, Place | str]:
    """Each file's place, by its header if the flag allows that, or why it has none."""
    (paths, by_header), columns = work, request.options.columns
    places: dict[Path, Place | str] = {}
    for path in paths:
        report(0, 0)
        try:
            places[path] = Place(Fingerprint.of(path), *predictor.neighbours.footprint(path, columns, by_header))
        except Exception as error:  # An input's own job will say more.
            places[path] = str(error)
    return places


def label(request: Request, predictor: Predictor, job: Job, report: Progress) -> Outcome:
    start = time.perf_counter()
    try:
        if finished := finished_outcome(request, job):
            return finished
        summary = _write_output(request, predictor, job, report)
        return Outcome(job.source, job.output, "labelled", summary, time.perf_counter() - start)
    except Exception as error:  # Whatever one file causes, the others are finished.
        with suppress(InputError, OSError):
            if finished := finished_outcome(request, job):  # by a run beside this one
                return finished
        return failure(job, error)


def finished_outcome(request: Request, job: Job) -> Outcome | None:
    """The job's outcome if there is nothing left to do."""
    record = Record.of(job.output)
    if record.run != request.run and not request.skip_finished and _may_overwrite(request, job):
        return None
    neighbours = list(job.neighbours.values())
    if not job.source.exists() or record.why_stale(job.output, job.source, request.recipe, neighbours):
        return None
    if record.why_not_ours(job.output):
        return None
    if record.error:
        replace(record, error=None).save(job.output)
    return Outcome(job.source, job.output, "labelled" if record.run == request.run else "skipped", record.summary)


def check_replaceable(request: Request, job: Job, path: Path) -> None:
    """Refuse to replace the job's output, or the product `path`, unless the user allows it or loses nothing."""
    if not os.path.lexists(path) or request.overwrite or (path == job.output and _may_overwrite(request, job)):
        return
    record = Record.of(job.output)
    if reason := record.why_not_ours(path):
        raise InputError(f"The output {path} exists already, and {reason}. Move it away, or pass --overwrite.")
    if path == job.output and record.source == path.name and record.input:
        raise InputError(f"The output {path} is a scan that was labelled in place. Move it away, or pass --overwrite.")
    if not request.skip_finished and record.run != request.run:
        raise InputError(f"The output {path} exists already. Pass --skip-finished to go on, or --overwrite.")


def failure(job: Job, error: BaseException) -> Outcome:
    """Note the error in the job's record."""
    message = str(error) or type(error).__name__
    with suppress(InputError, OSError):
        record = Record.of(job.output)
        replace(record, source=record.source or relative(job.source, job.output.parent), error=message).save(job.output)
    expected = isinstance(error, (InputError, OSError, MemoryError))
    trace = "" if expected else "".join(traceback.format_exception(error))
    message = message if str(job.source) in message else f"{job.source}: {message}"
    return Outcome(job.source, job.output, "failed", error=message, trace=trace)


def _may_overwrite(request: Request, job: Job) -> bool:
    return request.overwrite_input if is_same_file(job.source, job.output) else request.overwrite


def _write_output(request: Request, predictor: Predictor, job: Job, report: Progress) -> Summary:
    source, output, folder = job.source, job.output, job.output.parent
    check_replaceable(request, job, output)
    # Taken before the file is opened: if it changes in between, the output is stale and never wrongly finished.
    content = Fingerprint.of(source, job.content)
    if is_same_file(source, output):
        content = Fingerprint(identity(source, content))
    origin: dict[str, Any] = {"source": relative(source, folder), "input": content, "run": request.run}
    written = []

    def claim(partial: Path) -> None:
        report(0, 0)
        written.append(Fingerprint.of(partial))
        if finished_outcome(request, job):
            raise _FinishedMeanwhileError(f"Another run is writing {output}.")
        check_replaceable(request, job, output)
        Record(Record.of(output).files | {output.name: None}, **origin).save(output)

    result = predictor.predict_file(
        source,
        output,
        adjacent=list(job.neighbours),
        overwrite=True,
        overwrite_input=request.overwrite_input,
        on_progress=report,
        before_replace=claim,
        **asdict(request.options),
    )
    classes = [
        {"code": code, "name": name, "points": result.class_points[name]} for code, name in predictor.classes.items()
    ]
    lenders = [relative(Path(lender), folder) for lender in result.lenders]
    summary = Summary(result.num_points, result.num_unlabelled, classes, result.doubt, result.bounds, lenders)
    # Renaming has changed one of the file's times. If the others differ too, another run has replaced it since.
    stamp = stamp_of(output)
    ours = replace(written[0], stamp=stamp if stamp[:2] == written[0].stamp[:2] else ())
    files = Record.of(output).files | {output.name: ours}
    if result.object_scores:
        store(hidden(output, ".scores"), ObjectScores(result.object_scores))
    neighbours, lent = sorted(job.neighbours.values()), sorted(job.neighbours[Path(name)] for name in result.lenders)
    Record(files, **origin, recipe=request.recipe, neighbours=neighbours, lenders=lent, summary=summary).save(output)
    return summary
