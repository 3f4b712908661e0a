"""The evaluation report: pooled scores, a table by class, the confusion matrix, and the worst scenes with the cause."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stratformer.viz.palette import class_colour
from stratformer.viz.report_parts import (
    CLASS_HEADINGS,
    Html,
    Table,
    figure,
    heading,
    link,
    percent,
    score_names,
    write_tables,
)

WORST_SCENES = 10
_OBJECT_ERRORS = ("missed", "spurious", "merged", "split")
_OBJECT_CAPTION = (
    "Merged: true objects that share one prediction. Split: true objects that fell into several predictions. "
    "Any other object without a match is missed or, if predicted, spurious."
)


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
    details = {**(metrics.get("details") or {}), "confusion": counts}
    checkpoint, scenes = metrics.get("checkpoint"), metrics.get("scenes") or {}
    sizes = [f"{len(scenes):,} scene{'s' * (len(scenes) != 1)}", f"{counts.sum():,} labelled points"]
    sizes += [f"protocol {metrics['protocol']}"] if checkpoint and metrics.get("protocol") else []
    paths = checkpoint if isinstance(checkpoint, list) else [checkpoint]
    write_tables(
        path,
        f"Evaluation on {metrics['split']}" if metrics.get("split") not in (None, "all") else "Evaluation",
        filter(None, [" \u00b7 ".join(sizes), *paths, " ".join(details.get("overrides", ()))]),
        findings(details, class_names),
        [
            _class_table(metrics["iou"], details, class_names),
            _object_table(details, class_names),
            _confusion_table(counts, class_names),
            _worst_scenes(scenes, details.get("scenes", {})),
        ],
        {heading(name): figure(name, metrics[name]) for name in score_names(metrics)},
    )


def findings(details: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    """What a reader should know before the figures, from the `details` of metrics.json."""
    counts, found = np.asarray(details["confusion"]), [details.get("note")]
    if never := [name for k, name in enumerate(names) if counts[k].any() and not counts[:, k].any()]:
        found.append(f"Never predicted, although in the truth: {', '.join(never)}.")
    if unlabelled := counts[:, len(names) :].sum():
        found.append(f"{unlabelled:,} points have a true class but no prediction, and count as errors.")
    if objects := _describe_objects(object_totals(details)):
        found.append(f"Objects: {objects}.")
    if confusion := commonest_confusion(counts, names):
        found.append(f"Commonest confusion: {_describe_confusion(confusion)}.")
    return list(filter(None, found))


def commonest_confusion(counts: ArrayLike, names: Sequence[str]) -> dict[str, Any] | None:
    wrong = np.asarray(counts)[:, : len(names)] * (1 - np.eye(len(names), dtype=int))
    true, predicted = np.unravel_index(wrong.argmax(), wrong.shape)
    return {"true": names[true], "predicted": names[predicted], "points": int(wrong.max())} if wrong.any() else None


def object_totals(details: Mapping[str, Any]) -> dict[str, int]:
    return {kind: sum(details[kind].values()) for kind in (*_OBJECT_ERRORS, "merged_into") if kind in details}


def worst_scenes(scenes: Mapping[str, Mapping[str, Any]]) -> tuple[str, list[str]]:
    """The score that ranks scenes, and the names of the worst."""
    key = "pq" if any(scores.get("pq") is not None for scores in scenes.values()) else "miou"
    ranked = sorted((scores[key], name) for name, scores in scenes.items() if scores.get(key) is not None)
    return key, [name for _, name in ranked[:WORST_SCENES]]


def _describe_objects(totals: Mapping[str, Any]) -> str:
    into = {"merged": f" into {totals.get('merged_into')}"}
    return ", ".join(f"{totals[kind]:,} {kind}{into.get(kind, '')}" for kind in _OBJECT_ERRORS if totals.get(kind))


def _describe_confusion(confusion: Mapping[str, Any]) -> str:
    return f"{confusion['true']} taken for {confusion['predicted']} ({confusion['points']:,} points)"


def _class_table(iou: Mapping[str, Any], details: Mapping[str, Any], names: Sequence[str]) -> Table:
    counts, extra, rows = details["confusion"], [key for key in details if key.startswith("class_")], []
    extra = [key for key in extra if key in CLASS_HEADINGS]
    for index, name in enumerate(names):
        hits, true, predicted = counts[index, index], counts[index].sum(), counts[:, index].sum()
        scores = [hits / predicted if predicted else None, hits / true if true else None]
        scores += [details[key].get(name) for key in extra]
        colour = class_colour(details.get("codes", {}).get(name, index))
        rows.append([name, _bar(iou.get(name), colour), *map(percent, scores), f"{true:,}"])
    headings = ["Class", "IoU", "Precision", "Recall", *(CLASS_HEADINGS[key] for key in extra), "Points"]
    return Table("Classes", "Scores in percent.", headings, rows)


def _object_table(details: Mapping[str, Any], names: Sequence[str]) -> Table:
    counts = {name: [details.get(kind, {}).get(name, 0) for kind in _OBJECT_ERRORS] for name in names}
    rows = [[name, *(f"{count:,}" for count in own)] for name, own in counts.items() if any(own)]
    return Table("Object errors", _OBJECT_CAPTION, ["Class", *map(str.capitalize, _OBJECT_ERRORS)], rows)


def _confusion_table(counts: np.ndarray, names: Sequence[str]) -> Table:
    def cell(true: int, predicted: int) -> Html:
        count, kind = counts[true, predicted], "hit" if true == predicted else "miss"
        share = count / max(counts[true].sum(), 1)
        text = percent(share) if share >= 0.0005 else "&lt;0.1"
        shaded = f'<span class="{kind}" style="--share:{share**0.5:.2f}" title="{count:,} points">{text}</span>'
        return Html(shaded if count else "")

    columns = [*names, "unlabelled"] if counts[:, len(names) :].any() else list(names)
    rows = [[name, *(cell(true, column) for column in range(len(columns)))] for true, name in enumerate(names)]
    caption = "Rows are true classes and columns predictions, in percent of the row."
    return Table("Confusion matrix", caption, ["", *columns], rows, "matrix wide" if len(columns) > 8 else "matrix")


def _worst_scenes(scenes: Mapping[str, Mapping[str, Any]], about: Mapping[str, Mapping[str, Any]]) -> Table:
    key, worst = worst_scenes(scenes)
    others = [other for other in ("miou", "object_f1") if other != key and worst and other in scenes[worst[0]]]
    rows = []
    for name in worst:
        scores, facts = scenes[name], about.get(name, {})
        confusion = facts.get("commonest_confusion")
        why = "; ".join(filter(None, [_describe_objects(facts), confusion and _describe_confusion(confusion)]))
        title = link(name, facts["view"]) if "view" in facts else name
        rows.append([title, _bar(scores[key], "#5873d8"), why, *(percent(scores[other]) for other in others)])
    caption = f"{len(worst)} of {len(scenes):,}, lowest {heading(key)} first."
    caption += " A name opens the scene in 3D, with its errors showing." * any("view" in f for f in about.values())
    return Table("Worst scenes", caption, ["Scene", heading(key), "Why", *map(heading, others)], rows, "worst")


def _bar(value: float | None, colour: str) -> Html:
    style = f"width:{100 * (value or 0):.1f}%;background:{colour}"
    return Html(f'<span class="bar"><i style="{style}"></i></span><b>{percent(value)}</b>')
