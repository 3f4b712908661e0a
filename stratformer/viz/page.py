"""What the pages share: their frame, their assets and the colours of classes."""

from __future__ import annotations

import os
from html import escape
from importlib.resources import files

from stratformer._files import atomic_path
from stratformer.viz.palette import class_colour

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


distinct_colour = class_colour
