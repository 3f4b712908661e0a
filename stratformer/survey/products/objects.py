"""The objects of a survey: the files' pieces, joined where they meet."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from shapely.geometry.polygon import orient

from stratformer.inference.instances.parts import connected, rows_of_each
from stratformer.inference.results import OBJECT
from stratformer.survey.products.pieces import Totals, closed
from stratformer.survey.records import located

_FEWEST_POINTS, _LEAST_LINKS = 10, 1.5  # a smaller piece of a class is a speck of mislabelled points


class SurveyObject(NamedTuple):
    """`record` is an `OBJECT`, as in a prediction. `height` is above the terrain, or else the object's own."""

    record: np.void
    name: str
    height: float
    outline: Any
    files: list[str]
    crs: str | None


def join_pieces(parts: Mapping[Path, Mapping[str, Any]]) -> list[SurveyObject]:
    """The objects, numbered from 0 by falling score."""
    parts = {located(path.name, path.parent): part for path, part in parts.items()}
    files = [path for path in sorted(parts) for _ in parts[path]["pieces"]]
    pieces = [piece for path in sorted(parts) for piece in parts[path]["pieces"]]
    if not pieces:
        return []
    outlines = shapely.from_wkb([piece["outline"] for piece in pieces])
    groups = connected(_meeting(pieces, outlines, files, parts), len(pieces))
    totals = Totals(*(np.array([piece[key] for piece in pieces], float) for key in Totals._fields)).merged(groups)
    members, folder = rows_of_each(groups), os.path.commonpath([path.parent for path in parts])
    objects: list[SurveyObject] = []
    for group in np.argsort(-totals.sums[:, 1] / totals.sums[:, 0], kind="stable"):
        rows, (points, scores), highs = members[group], totals.sums[group], totals.highs[group]
        first, link = pieces[rows[0]], max(pieces[row]["link"] for row in rows)
        size = highs[3:6] + highs[:3]
        if first["is_instance"] or (points >= _FEWEST_POINTS and size.max() >= _LEAST_LINKS * link):
            values = len(objects), first["label"], scores / points, points, highs[3:6] - size / 2, size
            outline = outlines[rows[0]] if len(rows) == 1 else closed(shapely.union_all(outlines[rows]), link)
            height = size[first["up"]] if np.isnan(highs[6]) else highs[6]
            names = list(dict.fromkeys(files[row].relative_to(folder).as_posix() for row in rows))
            record: Any = np.array(values, OBJECT)[()]
            crs = parts[files[rows[0]]]["crs"]
            objects.append(SurveyObject(record, first["class"], height, _tidied(outline, link), names, crs))
    return objects


def _meeting(
    pieces: list[Mapping[str, Any]], outlines: np.ndarray, files: list[Path], parts: Mapping[Path, Mapping[str, Any]]
) -> list[tuple[int, int]]:
    """The pairs of pieces of one class that touch across the border of neighbouring files.

    Instances may touch without being one, so each joins only its best match in the other file, along a wide front.
    """
    links = np.array([piece["link"] for piece in pieces])
    grown = shapely.buffer(outlines, links / 2, join_style="mitre")
    near = {path: {located(name, path.parent) for name in part["neighbours"]} for path, part in parts.items()}
    pairs, fronts, widths = [], {}, np.sqrt(shapely.area(outlines))
    for one, other in shapely.STRtree(grown).query(grown, "intersects").T.tolist():
        if files[other] not in near[files[one]] or pieces[one]["label"] != pieces[other]["label"]:
            continue
        if not pieces[one]["is_instance"]:
            pairs.append((one, other))
        elif (front := grown[one].intersection(grown[other]).length / 2) > min(widths[[one, other]]) / 2 + links[one]:
            fronts[one, other] = front
    best = {(one, files[other]): other for one, other in sorted(fronts, key=fronts.__getitem__)}
    return pairs + [(one, other) for (one, _), other in best.items() if best.get((other, files[one])) == one]


def _tidied(outline: Any, link: float) -> Any:
    """Without the holes that chance leaves between points, and with outer rings counter-clockwise."""
    polygons = []
    for part in shapely.get_parts(outline.simplify(link / 3)):
        holes = [ring for ring in part.interiors if shapely.Polygon(ring).area > (2 * link) ** 2]
        polygons.append(orient(shapely.Polygon(part.exterior, holes)))
    return polygons[0] if len(polygons) == 1 else shapely.MultiPolygon(polygons)
