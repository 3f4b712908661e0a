"""What the pages share: their frame, their assets and the colours of classes."""

from __future__ import annotations

import colorsys
import os
from html import escape
from importlib.resources import files

from stratformer._files import atomic_path

_PALETTE = (
    *("#e0b070", "#8fb3dd", "#58b368", "#e4604e", "#b488e0", "#f2d24b"),
    *("#3fc1c0", "#f08fb8", "#a5714d", "#b5d65a", "#5873d8", "#f2913d"),
)
_GOLDEN_RATIO = 0.6180339887
# The browser itself then refuses any request, so a page cannot come to depend on the network.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:"


def asset(name: str) -> str:
    return (files("stratformer.viz") / "assets" / name).read_text(encoding="utf-8")


def write_page(path: str | os.PathLike[str], title: str, style: str, body: str) -> None:
    """Writes `body` (HTML) under `title` (text) with the style sheet of that name."""
    page = (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        f"<title>{escape(title)}</title>\n<style>\n{asset(style)}</style>\n</head>\n<body>\n{body}\n</body>\n</html>\n"
    )
    with atomic_path(path) as partial:
        partial.write_text(page, encoding="utf-8", errors="replace")  # a file name need not be valid Unicode


def distinct_colour(index: int) -> str:
    """The ``#rrggbb`` of the class or object with this index."""
    if index < len(_PALETTE):
        return _PALETTE[index]
    colour = colorsys.hsv_to_rgb(index * _GOLDEN_RATIO % 1, 0.45 + 0.15 * (index % 3), 0.95 - 0.15 * (index % 2))
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in colour)
