"""Writes objects as CSV, GeoJSON or GeoPackage."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyproj
import shapely

from stratformer._files import atomic_path, write_text
from stratformer.evaluation.tables import write_csv
from stratformer.settings import require
from stratformer.survey.products.objects import SurveyObject

_LENGTHS = dict.fromkeys(("x", "y", "z", "size_x", "size_y", "size_z", "height", "area"), "DOUBLE")
_COLUMNS = {"id": "INTEGER", "class": "TEXT", "label": "INTEGER", "score": "DOUBLE", "points": "INTEGER"}
_COLUMNS |= {**_LENGTHS, "files": "TEXT", "crs": "TEXT"}


def write_table(path: Path, objects: Sequence[SurveyObject], crs: str | None) -> None:
    """A GeoPackage's outlines are in `crs`, GeoJSON's in longitude and latitude, and all else in the files' own."""
    if path.suffix.lower() == ".gpkg":
        _write_geopackage(path, objects, crs)
    elif path.suffix.lower() == ".geojson":
        outlines = (shapely.transform(_outline_in(each, "EPSG:4326"), lambda xy: xy.round(9)) for each in objects)
        features = [
            {"type": "Feature", "properties": _row(each), "geometry": outline.__geo_interface__}
            for each, outline in zip(objects, outlines, strict=True)
        ]
        write_text(path, json.dumps({"type": "FeatureCollection", "features": features}) + "\n")
    elif objects:
        write_csv(path, [_row(each) | {"outline": shapely.to_wkt(each.outline, 4)} for each in objects])
    else:
        write_text(path, ",".join([*_COLUMNS, "outline"]) + "\n")


def _row(each: SurveyObject) -> dict[str, Any]:
    record = each.record
    lengths = [round(float(value), 6) for value in (*record["centre"], *record["size"], each.height, each.outline.area)]
    values = int(record["id"]), each.name, int(record["label"]), round(float(record["score"]), 4), int(record["points"])
    return dict(zip(_COLUMNS, (*values, *lengths, "; ".join(each.files), _crs_name(each.crs)), strict=True))


@cache
def _crs_name(wkt: str | None) -> str:
    crs: Any = wkt and pyproj.CRS(wkt).to_2d()
    crs = crs.source_crs if crs and crs.is_bound else crs  # as from a WKT with TOWGS84
    return (":".join(crs.to_authority() or ()) or crs.name) if crs else ""


@cache
def _transformer(source: str, target: str) -> pyproj.Transformer:
    return pyproj.Transformer.from_crs(pyproj.CRS(source).to_2d(), pyproj.CRS(target).to_2d(), always_xy=True)


def _outline_in(each: SurveyObject, crs: str | None) -> Any:
    if each.crs == crs:
        return each.outline
    require(bool(each.crs and crs), f"Some files have a CRS and some none, such as {each.files[0]}. Write a .csv file.")
    transform = _transformer(each.crs, crs).transform
    return shapely.transform(each.outline, lambda xy: np.column_stack(transform(*xy.T)))


def _write_geopackage(path: Path, objects: Sequence[SurveyObject], crs: str | None) -> None:
    from fudgeo import Field, MemoryGeoPackage, SpatialReferenceSystem
    from fudgeo.geometry import MultiPolygon

    system = SpatialReferenceSystem("Undefined Cartesian SRS", "NONE", -1, "undefined")
    if crs is not None:
        flat = pyproj.CRS(crs).to_2d()
        authority, code = ("EPSG", epsg) if (epsg := flat.to_epsg()) else ("NONE", 100_000)
        system = SpatialReferenceSystem(flat.name, authority, code, flat.to_wkt("WKT1_GDAL"))
    package = MemoryGeoPackage.create(flavor="EPSG")
    fields = [Field(name, kind) for name, kind in _COLUMNS.items()]
    package.create_feature_class(
        "objects", system, "MULTIPOLYGON", fields=fields, geom_name="outline", spatial_index=False
    )
    with closing(package.connection) as connection:
        for each in objects:
            parts = shapely.get_parts(_outline_in(each, crs))
            rings = [[np.array(ring.coords) for ring in (part.exterior, *part.interiors)] for part in parts]
            row = {"outline": MultiPolygon(rings, srs_id=system.srs_id), **_row(each)}
            connection.execute(
                f"INSERT INTO objects ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})", [*row.values()]
            )
        connection.commit()
        connection.execute("PRAGMA user_version = 10300")  # Nothing newer is used, and GDAL 3.6 warns of 1.4.
        with atomic_path(path) as partial, closing(sqlite3.connect(partial)) as file:
            connection.backup(file)
