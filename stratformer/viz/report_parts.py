"""What the report and the comparison share: the names and forms of scores, and tables in which all text stays text."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any, NamedTuple
from urllib.parse import quote

from stratformer.viz.page import write_page

NOT_SCORES = ("format_version", "split", "checkpoint", "protocol", "scenes", "details", "iou")
CLASS_HEADINGS = {"iou": "IoU", "acc": "Acc", "class_ap": "AP", "class_ap50": "AP50", "class_pq": "PQ"}
_HEADINGS = {
    "miou": "mIoU",
    "macc": "mAcc",
    "oa": "OA",
    "ap": "AP",
    "ap50": "AP50",
    "ap25": "AP25",
    "pq": "PQ",
    "object_f1": "object F1",
}


class Html(str):
    """Markup of ours. Any other string is escaped."""


class Table(NamedTuple):
    """A section of a page. The first cell of a row is its name."""

    title: str
    caption: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    style: str = ""


def score_names(metrics: Mapping[str, Any]) -> list[str]:
    """The scores in the content of metrics.json, or in one of its scenes."""
    return [name for name in metrics if name not in NOT_SCORES]


def heading(name: str) -> str:
    return _HEADINGS.get(name, name)


def percent(fraction: float | None) -> str:
    return figure("oa", fraction)


def figure(name: str, value: float | None, sign: str = "") -> str:
    """A built-in score in percent, and a user's, whose unit is unknown, as it is. A difference has a `sign`."""
    if value is None or value != value:
        return "-"
    return f"{100 * value:{sign}.{2 if sign else 1}f}" if name in _HEADINGS else f"{value:{sign}.4g}"


def link(text: str, path: str) -> Html:
    return Html(f'<a href="{quote(path)}">{escape(text)}</a>')


def write_tables(
    path: str | os.PathLike[str],
    title: str,
    facts: Iterable[str],
    findings: Iterable[str],
    tables: Iterable[Table],
    cards: Mapping[str, str] | None = None,
) -> None:
    """Writes a page: what was scored, the sentences to read first, the main figures, and the tables that have rows."""
    figures = (f"<div>{_each('dt', [name])}{_each('dd', [text])}</div>" for name, text in (cards or {}).items())
    parts = [
        f"<header><h1>{escape(title)}</h1>{_each('p', facts)}</header>",
        f"<ul>{_each('li', findings)}</ul>",
        f"<dl>{''.join(figures)}</dl>",
        *(_section(table) for table in tables if table.rows),
    ]
    write_page(path, title, "report.css", "<main>\n" + "\n".join(parts) + "\n</main>")


def _section(table: Table) -> str:
    head = "".join(f"<th>{_each('span', [text])}</th>" for text in table.headings)
    body = "".join(f"<tr>{_each('th', [name])}{_each('td', cells)}</tr>" for name, *cells in table.rows)
    return (
        f'<section>{_each("h2", [table.title])}{_each("p", [table.caption])}<div class="scroll" tabindex="0">'
        f'<table class="{table.style}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div></section>'
    )


def _each(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{text if isinstance(text, Html) else escape(text)}</{tag}>" for text in texts)
