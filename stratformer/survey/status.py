"""What is finished in an output folder, and what is not."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from stratformer._files import PathLike, digest
from stratformer.errors import InputError
from stratformer.settings import require
from stratformer.survey.paths import find_inputs, plan_outputs
from stratformer.survey.plans import Plan, read_plans
from stratformer.survey.records import HIDDEN, Fingerprint, Record, Summary, identity, located, relative

State = Literal["finished", "failed", "stale", "missing"]


@dataclass(frozen=True)
class TileStatus:
    """One output. A stale one exists, but is not what `predict --skip-finished` would leave; `reason` says why."""

    output: Path
    source: Path | None
    state: State
    reason: str
    summary: Summary | None
    products: list[Path]


def read_status(folder: PathLike) -> list[TileStatus]:
    """The outputs of all calls that wrote into `folder` or below it, and of the inputs that were added since."""
    folder = Path(folder)
    require(folder.is_dir(), f"{folder} is no folder. Give the output folder of `stratformer predict`.")
    tiles: dict[Path, TileStatus] = {}
    for parent, folders, _ in os.walk(folder):
        if HIDDEN in folders:
            folders.remove(HIDDEN)
            for age, plan in enumerate(reversed(read_plans(Path(parent)))):
                tiles |= {tile.output: tile for tile in _of_plan(plan, Path(parent), tiles, superseded=age > 0)}
    require(bool(tiles), f"{folder} holds no records of `stratformer predict`. Give the folder that it wrote into.")
    return [tiles[output] for output in sorted(tiles)]


def _of_plan(plan: Plan, folder: Path, known: dict[Path, TileStatus], superseded: bool) -> Iterator[TileStatus]:
    recipe = dict(plan.recipe)
    with suppress(OSError):
        if plan.checkpoint.startswith("./"):
            recipe["model"] = Fingerprint.of(located(plan.checkpoint[2:], folder)).sha256

    table = located(plan.table, folder) if plan.table else None
    listed = set((Record.of(table).products or {}).get("parts", ())) if table and table.exists() else set()

    @cache
    def neighbour(name: str) -> str | None:
        path = located(name, folder)
        return identity(path, plan.contents[name]) if path.exists() else None

    for name, source_name in (_added_inputs(plan, folder) | plan.sources).items():
        if (output := folder / name) in known:
            continue
        record, source = Record.of(output), located(source_name, folder)
        if superseded and not output.exists() and not os.path.lexists(source):  # a bad input that was taken out
            continue
        state: State = "stale"
        if not output.exists() or (record.source is None and source.exists() and source.samefile(output)):
            state, reason = "missing", "it has not been written" if record.recipe is None else "it has been deleted"
        else:
            neighbours = [neighbour(other) for other in plan.neighbours.get(source_name, ())]
            current = record.neighbours if None in neighbours else [str(other) for other in neighbours]
            reason = record.why_not_ours(output) or record.why_stale(output, source, recipe, current) or ""
            reason = reason or _why_products_lack(record, output, plan)
            if table and not reason and digest(record.products) not in listed:
                reason = f"its objects are not in {table.name}"
            state = "stale" if reason else "finished"
        if record.error and state != "finished":
            state, reason = "failed", record.error
        products = [output.with_name(file) for file in (record.products or {}).get("files", ())]
        yield TileStatus(output, source, state, reason, record.summary if output.exists() else None, products)


def _why_products_lack(record: Record, output: Path, plan: Plan) -> str:
    if plan.products is None:
        return ""
    made = record.products is not None and record.products["settings"] == plan.products
    whole = made and all(output.with_name(name).exists() for name in (record.products or {})["files"])
    return "" if whole else "its products have not been made"


def _added_inputs(plan: Plan, folder: Path) -> dict[str, str]:
    """The outputs that the same arguments would give now, with their inputs."""
    if plan.output != ".":
        return {}
    with suppress(InputError):
        names, _ = find_inputs([str(located(name, folder)) for name in plan.inputs], folder, plan.recipe["columns"])
        planned = set(plan.sources.values())
        sources = {source: relative(source, folder) for source in names}
        if not planned.issuperset(sources.values()):
            outputs = plan_outputs(names, folder, one_input=False)
            added = [source for source in outputs if sources[source] not in planned]
            return {outputs[source].relative_to(folder).as_posix(): sources[source] for source in added}
    return {}
