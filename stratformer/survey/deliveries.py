"""The second round of a call: products, made of each labelled file with its labelled neighbours, and recorded."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from stratformer._files import check_output, digest, stamp_of
from stratformer.errors import InputError
from stratformer.inference.predictor import Predictor, Progress, points_bar
from stratformer.io import open_cloud
from stratformer.launch import launched
from stratformer.settings import require, settings
from stratformer.survey.jobs import Job, Outcome, Request, check_replaceable, failure
from stratformer.survey.products import Products
from stratformer.survey.records import Fingerprint, ObjectScores, Record, hidden, load, located, relative, store
from stratformer.survey.workers import Workers


@dataclass(frozen=True)
class _Delivery:
    """`wanted` is what the record's `products` will be, beside the names of the files."""

    job: Job
    neighbours: list[Path]
    wanted: dict[str, Any]


@settings()
class _Objects:
    """A file's part of the table."""

    part: dict[str, Any]


def described(products: Products) -> dict[str, Any] | None:
    """The settings that can change a file's products. The table's name cannot."""
    chosen = {"objects": bool(products.objects), "object_classes": list(products.object_classes)}
    return asdict(products) | chosen if products else None


def check_products(request: Request, predictor: Predictor, jobs: Sequence[Job]) -> None:
    """Refuse before any work what could not be made, or would replace something."""
    products, checkpoint = request.products, predictor.checkpoint
    products.check(checkpoint.classes, checkpoint.preprocessing, checkpoint.is_panoptic)
    for job in jobs[:1]:
        reader = None
        with suppress(InputError):  # Its own job will name a bad input.
            reader = open_cloud(job.source, columns=request.options.columns)
        if reader is not None:
            with reader:
                products.check_input(reader)
    rasters = Counter(str(path).casefold() for job in jobs for path in products.files(job.output))
    for path, count in rasters.most_common(1):
        require(count == 1, f"Two inputs would both give {path}. Rename one.")
    if table := products.objects:
        scans = {os.path.realpath(path) for job in jobs for path in (job.source, job.output)}
        require(os.path.realpath(table) not in scans, f"--objects {table} is one of the scans. Choose another name.")
        _check_table(request, table)


def deliver(
    workers: Workers, request: Request, jobs: list[Job], kept: dict[Path, Path], total: int, shown: bool
) -> Iterator[Outcome]:
    """Make the products of this rank's labelled files that are not up to date, and yield the failures.

    Args:
        kept: by source, outputs that are left alone, such as corrected ones. They are still neighbours of the others.
        total: the number of inputs of all ranks, the failed ones included.
    """
    outputs = dict(_of_all_ranks([(os.path.realpath(job.source), job.output) for job in jobs]))
    own = set(outputs.values())
    for source, output in kept.items():
        if Record.of(output).recipe == request.recipe and output.is_file():
            outputs[os.path.realpath(source)] = output
    records = {output: Record.of(output) for output in outputs.values()}
    labels = {output: digest([r.input and r.input.sha256, r.recipe, r.neighbours]) for output, r in records.items()}
    left, done = [], []
    for job in jobs:
        record, folder = records[job.output], job.output.parent
        neighbours = [outputs[real] for real in map(os.path.realpath, _lenders(job, record)) if real in outputs]
        seen = {relative(output, folder): labels[output] for output in (job.output, *neighbours)}
        wanted, made = {"settings": described(request.products), "labels": digest(seen)}, dict(record.products or {})
        files = [folder / name for name in made.pop("files", ())]
        needed = [*files, *([hidden(job.output, ".objects")] if request.products.objects else [])]
        if made == wanted and all(map(os.path.exists, needed)) and not any(map(record.why_not_ours, files)):
            done.append(job.output)
        else:
            left.append(_Delivery(job, neighbours, wanted))
    with points_bar("Products", len(left), shown and bool(left), unit=" files") as bar:
        for delivery, failed in workers.map(_make, left, lambda *_: None):
            bar.update()
            if failed is None:
                done.append(delivery.job.output)
            else:
                yield failure(delivery.job, failed) if isinstance(failed, Exception) else failed
    done = _of_all_ranks(done)
    if (table := request.products.objects) and done and launched().rank == 0:
        if len(done) < total:
            warnings.warn(f"{table} is not up to date for the files that failed.", stacklevel=1)
        _write_table(request, table, {*done, *_listed_before(request, table, own)})


def _lenders(job: Job, record: Record) -> list[Path]:
    """By their content, since inputs or outputs may have moved. Early records have only their names."""
    if record.lenders is not None:
        return [path for path, content in job.neighbours.items() if content in record.lenders]
    names = {Path(name).name for name in record.summary.lenders} if record.summary else set()
    return [path for path in job.neighbours if path.name in names]


def _of_all_ranks(items: list[Any]) -> list[Any]:
    """Waits for the other ranks of a launcher."""
    shares = [items] * launched().world_size
    if len(shares) > 1:
        torch.distributed.all_gather_object(shares, items)
    return [item for share in shares for item in share]


def _make(request: Request, predictor: Predictor, delivery: _Delivery, report: Progress) -> Outcome | None:
    job, checkpoint, output = delivery.job, predictor.checkpoint, delivery.job.output
    try:
        report(0, 0)
        before, stamps = Record.of(output), {}

        def claim(path: Path) -> None:
            check_replaceable(request, job, path)
            stamps[path] = path.exists() and stamp_of(path)
            replace(before, files=before.files | {path.name: None for path in stamps}, products=None).save(output)

        try:
            for raster in (rasters := request.products.files(output)):
                claim(raster)
            objects = load(ObjectScores, hidden(output, ".scores"))
            part = request.products.make(
                output,
                delivery.neighbours,
                checkpoint.classes,
                checkpoint.preprocessing,
                checkpoint.is_panoptic,
                "classification" if request.options.only_unclassified else "pred_label",
                before_replace=lambda _: claim(output),
                object_scores=objects.scores if objects else (),
            )
            if request.products.objects:
                store(hidden(output, ".objects"), _Objects(part))
        finally:
            written = [path for path, stamp in stamps.items() if path.exists() and stamp_of(path) != stamp]
            after = replace(before, files=before.files | {path.name: Fingerprint.of(path) for path in written})
            replace(after, products=None).save(output)
        made = delivery.wanted | {"files": [path.name for path in rasters if path.exists()]}
        replace(after, products=made, error=None).save(output)
    except Exception as error:
        return failure(job, error)
    return None


def _listed_before(request: Request, table: Path, own: set[Path]) -> Iterator[Path]:
    """The outputs of earlier calls whose rows stay in the table, such as those whose inputs have been archived."""
    earlier, ours = Record.of(table).products or {}, set(map(os.path.realpath, own))
    for name, listed in zip(earlier.get("outputs", ()), earlier.get("parts", ()), strict=False):
        output = located(name, table.parent)
        is_kept = request.skip_finished and table.exists() and output.exists() and os.path.realpath(output) not in ours
        if is_kept and digest(Record.of(output).products) == listed:
            yield output


def _check_table(request: Request, table: Path) -> None:
    check_output(table, request.overwrite or (request.skip_finished and not Record.of(table).why_not_ours(table)))


def _write_table(request: Request, table: Path, outputs: set[Path]) -> None:
    parts = {}
    for output in sorted(outputs):
        if (stored := load(_Objects, path := hidden(output, ".objects"))) is None:
            raise InputError(f"{path} is damaged. Delete it, and go on with --skip-finished.")
        parts[output] = stored.part
    _check_table(request, table)
    request.products.write_objects(parts)
    listed = {relative(output, table.parent): digest(Record.of(output).products) for output in parts}
    Record({table.name: Fingerprint.of(table)}, products={"outputs": [*listed], "parts": [*listed.values()]}).save(
        table
    )
