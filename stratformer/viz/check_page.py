"""The check page of a labelled folder: a map and a table of its tiles, and 3D views of the most doubtful ones."""

from __future__ import annotations

import os
import shlex
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stratformer.errors import InputError
from stratformer.viz.page import asset, data_script, encoded, scripts, write_page
from stratformer.viz.palette import class_colour
from stratformer.viz.relief import shaded_tiles
from stratformer.viz.viewer import MAX_POINTS, VIEWER_SCRIPTS, scene_of

if TYPE_CHECKING:
    from stratformer.survey.status import TileStatus

VIEWS = 24


def write_check_page(
    folder: Path,
    tiles: Sequence[TileStatus],
    path: str | os.PathLike[str],
    *,
    views: int = VIEWS,
    max_points: int = MAX_POINTS,
    **options: Any,
) -> str:
    """Writes the page and returns its summary.

    Args:
        tiles: the state of each output in `folder`.
        views: how many tiles, by falling doubt, have their 3D view in the page. For the others it gives the command.
        max_points: shared among those views.
        options: for each view, as in `scene_of`.
    """
    if views < 0 or max_points < 1:
        raise InputError(f"A page cannot show {views} views of {max_points} points. Give positive numbers.")
    totals: Counter[tuple[int, str]] = Counter()
    for tile in tiles:
        totals.update(_class_points(tile))
    classes = sorted(totals)
    rows = [_row(folder, tile, classes) for tile in tiles]
    with_points = [index for index, row in enumerate(rows) if row["doubt"] is not None]
    chosen = sorted(with_points, key=lambda index: -rows[index]["doubt"])[:views]
    scenes, options = [], {"classes": dict(classes), **options}
    for index in chosen:
        try:
            share = max(max_points // len(chosen), 1)
            scene = scene_of(tiles[index].output, title=rows[index]["name"], max_points=share, **options)
        except (InputError, OSError) as error:  # a stale output may be anything by now
            warnings.warn(str(error), stacklevel=2)
        else:
            rows[index]["view"] = f"view-{index}"
            scenes.append(data_script(f"view-{index}", scene))
    states = Counter(tile.state for tile in tiles)
    counts = ", ".join(f"{count:,} {state}" for state, count in states.most_common())
    summary = f"{len(tiles):,} tile{'s' * (len(tiles) != 1)} ({counts}), {sum(totals.values()):,} labelled points"
    atlas, side, note = shaded_tiles(tiles)
    survey: dict[str, Any] = {
        "title": folder.resolve().name,
        "summary": summary,
        "classes": [[name, class_colour(code)] for code, name in classes],
        "tiles": rows,
        "relief": {"pixels": encoded(atlas), "width": atlas.shape[1], "side": side, "note": note},
    }
    body = asset("check.html") + asset("viewer.html") + data_script("survey", survey) + "".join(scenes)
    body += scripts(*VIEWER_SCRIPTS, "map.js", "check.js")
    write_page(path, survey["title"], ("viewer.css", "check.css"), body)
    return summary


def _class_points(tile: TileStatus) -> dict[tuple[int, str], int]:
    return {(item["code"], item["name"]): item["points"] for item in tile.summary.classes} if tile.summary else {}


def _row(folder: Path, tile: TileStatus, classes: Sequence[tuple[int, str]]) -> dict[str, Any]:
    points, summary = _class_points(tile), tile.summary
    return {
        "name": tile.output.relative_to(folder).as_posix(),
        "command": f"stratformer view {_shell_word(str(tile.output))} --open" if summary else None,
        "state": tile.state,
        "reason": tile.reason,
        "points": summary and summary.points,
        "doubt": summary.doubt if summary and any(points.values()) else None,
        "box": [corner[:2] for corner in summary.bounds] if summary and summary.bounds else None,
        "classes": [points.get(key, 0) for key in classes],
    }


def _shell_word(text: str) -> str:
    return f'"{text}"' if os.name == "nt" else shlex.quote(f"./{text}" if text.startswith("-") else text)
