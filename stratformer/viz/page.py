"""What the pages share: their frame, their assets and the way in which they hold data."""

from __future__ import annotations

import base64
import json
import os
from html import escape
from importlib.resources import files
from typing import Any

import numpy as np

from stratformer._files import atomic_path

# The browser itself then refuses any request, so a page cannot come to depend on the network.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:"


def asset(name: str) -> str:
    return (files("stratformer.viz") / "assets" / name).read_text(encoding="utf-8")


def scripts(*names: str) -> str:
    return "".join(f"<script>\n{asset(name)}</script>\n" for name in names)


def data_script(name: str, data: Any) -> str:
    """For `readData(name)` in the page."""
    text = json.dumps(data, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")  # no name can close it
    return f'<script id="{name}" type="application/json">{text}</script>\n'


def encoded(values: np.ndarray) -> list[str]:
    """For `decode` in the page."""
    return [values.dtype.name, base64.b64encode(values.astype(values.dtype.newbyteorder("<")).tobytes()).decode()]


def write_page(path: str | os.PathLike[str], title: str, style: str | tuple[str, ...], body: str) -> None:
    """Writes `body` (HTML) under `title` (text) with the style sheets of these names."""
    sheets = "".join(map(asset, [style] if isinstance(style, str) else style))
    page = (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        f"<title>{escape(title)}</title>\n<style>\n{sheets}</style>\n</head>\n<body>\n{body}\n</body>\n</html>\n"
    )
    with atomic_path(path) as partial:
        partial.write_text(page, encoding="utf-8", errors="replace")  # a file name need not be valid Unicode
