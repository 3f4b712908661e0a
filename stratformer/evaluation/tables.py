"""Tables of scores for a terminal or a spreadsheet."""

import csv
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stratformer._files import atomic_path
from stratformer.viz.report import findings
from stratformer.viz.report_parts import CLASS_HEADINGS, figure, heading, percent, score_names

# What a spreadsheet would take for a formula, a number or a date.
_NOT_TEXT = re.compile(r"\s*[-=+@]|\d[-\d.,:/eE]*$")


def format_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns: the first to the left, the others to the right."""
    lines = [headings, *rows]
    first, *others = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, others)]) for name, *cells in lines)


def score_table(metrics: Mapping[str, Any]) -> str:
    """The scores by class and pooled, and the report's findings, from the content of metrics.json."""
    details = {**metrics["details"], "iou": metrics["iou"]}
    columns = [key for key in CLASS_HEADINGS if key in details]
    rows = [
        [name, f"{sum(counts):,}", *(percent(details[key][name]) for key in columns)]
        for name, counts in zip(metrics["iou"], details["confusion"], strict=True)
    ]
    table = format_table(["class", "points", *map(CLASS_HEADINGS.__getitem__, columns)], rows)
    pooled = "  ".join(f"{heading(name)} {figure(name, metrics[name])}" for name in score_names(metrics))
    return "\n".join([table, "", pooled, *findings(details, list(metrics["iou"]))])


def sweep_table(jobs: Sequence[Mapping[str, Any]]) -> str:
    """A row per job, named by the overrides that vary, from the content of each one's metrics.json."""
    shared = set.intersection(*(set(job["details"]["overrides"]) for job in jobs))
    names = list(dict.fromkeys(name for job in jobs for name in score_names(job)))
    labels = [" ".join(text for text in job["details"]["overrides"] if text not in shared) for job in jobs]
    rows = [[label, *(figure(name, job.get(name)) for name in names)] for label, job in zip(labels, jobs, strict=True)]
    return format_table(["settings", *map(heading, names)], rows)


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Write the rows under all their keys. An undefined figure is an empty cell, and text stays text."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    with atomic_path(path) as partial, partial.open("w", newline="", encoding="utf-8", errors="replace") as file:
        csv.writer(file).writerows(map(_cell, line) for line in [columns, *(map(row.get, columns) for row in rows)])


def _cell(value: Any) -> Any:
    if isinstance(value, str) and _NOT_TEXT.match(value):
        return f"'{value}"
    return value if value == value else None
