"""Tables of scores for a terminal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from stratformer.viz.report import figure, heading, score_names

_CLASS_HEADINGS = {"iou": "IoU", "acc": "Acc", "class_ap": "AP", "class_ap50": "AP50", "class_pq": "PQ"}


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{100 * fraction:.1f}"


def format_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns: the first to the left, the others to the right."""
    lines = [headings, *rows]
    first, *others = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, others)]) for name, *cells in lines)


def score_table(metrics: Mapping[str, Any]) -> str:
    """The scores by class and pooled, from the content of metrics.json."""
    details = {**metrics["details"], "iou": metrics["iou"]}
    columns = [key for key in _CLASS_HEADINGS if key in details]
    rows = [
        [name, f"{sum(counts):,}", *(percent(details[key][name]) for key in columns)]
        for name, counts in zip(metrics["iou"], details["confusion"], strict=True)
    ]
    pooled = "  ".join(f"{heading(name)} {figure(name, metrics[name])}" for name in score_names(metrics))
    lines = [format_table(["class", "points", *map(_CLASS_HEADINGS.__getitem__, columns)], rows), "", pooled]
    if unlabelled := sum(counts[-1] for counts in details["confusion"]):
        lines.append(f"{unlabelled:,} points have a true class but no prediction, and count as errors.")
    return "\n".join(lines)
