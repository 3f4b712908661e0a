"""The evaluation report: pooled scores, a table by class, the confusion matrix and the worst scenes."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stratformer.viz.page import distinct_colour, write_page

SCORE_HEADINGS = {
    "miou": "mIoU",
    "macc": "mAcc",
    "oa": "OA",
    "ap": "AP",
    "ap50": "AP50",
    "ap25": "AP25",
    "pq": "PQ",
    "object_f1": "object F1",
}
_CLASS_SCORES = {"class_ap": "AP", "class_ap50": "AP50", "class_pq": "PQ"}
_WORST_SCENES = 15


def score_names(metrics: Mapping[str, Any]) -> list[str]:
    """The scores in the content of metrics.json, or in one of its scenes."""
    others = ("format_version", "split", "checkpoint", "protocol", "scenes", "details", "iou")
    return [name for name in metrics if name not in others]


def heading(name: str) -> str:
    return SCORE_HEADINGS.get(name, name)


def figure(name: str, value: float | None, sign: str = "") -> str:
    """A built-in score in percent, and a user's, whose unit is unknown, as it is."""
    if value is None or value != value:
        return "-"
    return f"{100 * value:{sign}.1f}" if name in SCORE_HEADINGS else f"{value:{sign}.4g}"


def write_report(
    path: str | os.PathLike[str], metrics: Mapping[str, Any], confusion: ArrayLike, class_names: Sequence[str]
) -> None:
    """Writes one HTML page.

    Args:
        path: the page.
        metrics: the content of metrics.json.
        confusion: [K, K] points by true class (rows) and predicted class; a further column counts unlabelled points.
        class_names: the K names.
    """
    counts = np.asarray(confusion, dtype=np.int64)
    title = f"Evaluation on {metrics['split']}" if metrics.get("split") else "Evaluation"
    sections = [
        f"<header><h1>{escape(title)}</h1>{_provenance(metrics, int(counts.sum()))}</header>",
        _headline(metrics),
        _section("Classes", "Scores in percent.", _class_table(metrics, counts, class_names)),
        _section(
            "Confusion matrix",
            "Rows are true classes and columns predictions, in percent of the row.",
            _confusion_table(counts, class_names),
        ),
        _worst_scenes(metrics.get("scenes") or {}),
    ]
    write_page(path, title, "report.css", "<main>\n" + "\n".join(sections) + "\n</main>")


def _provenance(metrics: Mapping[str, Any], points: int) -> str:
    checkpoint, scenes = metrics.get("checkpoint"), len(metrics.get("scenes") or {})
    facts = [f"{scenes:,} scene{'s' * (scenes != 1)}", f"{points:,} labelled points"]
    facts += [f"protocol {metrics['protocol']}"] if checkpoint and metrics.get("protocol") else []
    lines = [" \u00b7 ".join(facts), *(checkpoint if isinstance(checkpoint, list) else [checkpoint])]
    lines.append((metrics.get("details") or {}).get("note"))
    return "".join(f"<p>{escape(str(line))}</p>" for line in lines if line)


def _headline(metrics: Mapping[str, Any]) -> str:
    cards = [
        f"<div><dt>{name}</dt><dd>{_percent(metrics[key])}</dd></div>"
        for key, name in SCORE_HEADINGS.items()
        if key in metrics
    ]
    return f"<dl>{''.join(cards)}</dl>"


def _class_table(metrics: Mapping[str, Any], counts: np.ndarray, names: Sequence[str]) -> str:
    details = metrics.get("details") or {}
    extra = [key for key in _CLASS_SCORES if key in details]
    rows = []
    for index, name in enumerate(names):
        hits, true, predicted = counts[index, index], counts[index].sum(), counts[:, index].sum()
        scores = [hits / predicted if predicted else None, hits / true if true else None]
        scores += [details[key].get(name) for key in extra]
        cells = [f"{true:,}", _bar(metrics["iou"].get(name), distinct_colour(index)), *map(_percent, scores)]
        rows.append(_row(name, cells))
    return _table(["Class", "Points", "IoU", "Precision", "Recall", *(_CLASS_SCORES[key] for key in extra)], rows)


def _confusion_table(counts: np.ndarray, names: Sequence[str]) -> str:
    columns = [*names, "unlabelled"] if counts[:, len(names) :].any() else list(names)
    rows = []
    for index, name in enumerate(names):
        cells = []
        for column, count in enumerate(counts[index, : len(columns)]):
            share = count / max(counts[index].sum(), 1)
            kind = "hit" if column == index else "miss"
            shaded = (
                f'<td class="{kind}" style="--share:{share**0.5:.2f}" title="{count:,} points">{_percent(share)}</td>'
            )
            cells.append(shaded if count else "<td></td>")
        rows.append(f"<tr><th>{escape(name)}</th>{''.join(cells)}</tr>")
    return _table(["", *columns], rows, "matrix wide" if len(columns) > 8 else "matrix")


def _worst_scenes(scenes: Mapping[str, Mapping[str, Any]]) -> str:
    key = "pq" if any(scores.get("pq") is not None for scores in scenes.values()) else "miou"
    scored = [name for name, scores in scenes.items() if scores.get(key) is not None]
    worst = sorted(scored, key=lambda name: scenes[name][key])[:_WORST_SCENES]
    if not worst:
        return _section("Worst scenes", "No scene has labels.", "")
    others = [other for other in ("miou", "oa", "ap", "object_f1") if other != key and other in scenes[worst[0]]]
    rows = []
    for name in worst:
        scores = scenes[name]
        ious = {label: iou for label, iou in scores.get("iou", {}).items() if iou is not None}
        weakest = min(ious, key=ious.__getitem__, default=None)
        cells = [_bar(scores[key], "#5873d8"), *(_percent(scores.get(other)) for other in others)]
        rows.append(_row(name, [*cells, "" if weakest is None else f"{escape(weakest)} ({_percent(ious[weakest])})"]))
    table = _table(
        ["Scene", SCORE_HEADINGS[key], *(SCORE_HEADINGS[other] for other in others), "Weakest class (IoU)"], rows
    )
    return _section("Worst scenes", f"{len(worst)} of {len(scored):,}, lowest {SCORE_HEADINGS[key]} first.", table)


def _section(title: str, caption: str, content: str) -> str:
    return f'<section><h2>{title}</h2><p>{caption}</p><div class="scroll">{content}</div></section>'


def _table(headings: Iterable[str], rows: Iterable[str], kind: str = "") -> str:
    head = "".join(f"<th><span>{escape(heading)}</span></th>" for heading in headings)
    return f'<table class="{kind}"><thead><tr>{head}</tr></thead><tbody>{"".join(rows)}</tbody></table>'


def _row(name: str, cells: Iterable[str]) -> str:
    """`name` is text, the cells are HTML."""
    return f"<tr><th>{escape(name)}</th>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"


def _bar(value: float | None, colour: str) -> str:
    style = f"width:{100 * (value or 0):.1f}%;background:{colour}"
    return f'<span class="bar"><i style="{style}"></i></span><b>{_percent(value)}</b>'


def _percent(value: float | None) -> str:
    return "\u2013" if value is None else f"{100 * value:.1f}"
