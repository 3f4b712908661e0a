"""What a call set out to do. It is kept in the output folder, so that `status` knows what is missing."""

from __future__ import annotations

from dataclasses import field, replace
from pathlib import Path
from typing import Any

from stratformer._files import digest
from stratformer.settings import settings
from stratformer.survey.records import HIDDEN, Fingerprint, Record, load, located, store


@settings()
class Plan:
    """Paths are relative to the output folder.

    Attributes:
        inputs, output: the files, folders and patterns that were named.
        checkpoint: its path or shipped name.
        recipe, products: as in `Record`.
        sources: each output's input.
        neighbours: for each input, the files that could lend it a margin.
        contents: of those files.
        table: the table of objects, if one was ordered.
    """

    inputs: list[str]
    output: str
    checkpoint: str
    recipe: dict[str, Any]
    products: dict[str, Any] | None
    sources: dict[str, str]
    neighbours: dict[str, list[str]] = field(default_factory=dict)
    contents: dict[str, Fingerprint] = field(default_factory=dict)
    table: str | None = None

    def save(self, folder: Path) -> Path:
        """It takes the place of an earlier plan for the same arguments, except for outputs whose inputs have gone."""
        path = folder / HIDDEN / "plans" / f"{digest([self.inputs, self.output])}.json"
        if (earlier := load(Plan, path)) and (gone := earlier.archived(folder, self)):
            replace(earlier, inputs=[*gone.values()], output=".", sources=gone).save(folder)
        store(path, self)
        return path

    def archived(self, folder: Path, later: Plan) -> dict[str, str]:
        """The part of `sources` of which only the output is left, and which the `later` plan leaves out."""
        dropped = ((name, source) for name, source in self.sources.items() if name not in later.sources)
        return {name: old for name, old in dropped if (folder / name).is_file() and not located(old, folder).exists()}


def read_plans(folder: Path) -> list[Plan]:
    """Oldest first."""
    paths = sorted((folder / HIDDEN / "plans").glob("*.json"), key=lambda path: path.stat().st_mtime_ns)
    return [plan for path in paths if (plan := load(Plan, path))]


def archived_outputs(folder: Path, plan: Plan) -> list[Path]:
    """Earlier outputs of the same recipe whose inputs have gone. They lend the margins that those did."""
    outputs = {folder / name for earlier in read_plans(folder) for name in earlier.archived(folder, plan)}
    return sorted(output for output in outputs if Record.of(output).recipe == plan.recipe)
