"""The coordinate reference system of a LAS file, from its WKT or its GeoTIFF keys."""

import struct
import warnings
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from stratformer.errors import InputError
from stratformer.io.las.header import CRS_IS_WKT, PROJECTION, WKT, Header
from stratformer.structures.cloud import parse_crs

_KEYS, _DOUBLES = (PROJECTION, 34735), (PROJECTION, 34736)
_MODEL, _GEODETIC, _PROJECTED, _UNIT, _UNIT_SIZE, _VERTICAL, _VERTICAL_UNIT = 1024, 2048, 3072, 3076, 3077, 4096, 4099
_GEOGRAPHIC_MODEL, _GEOCENTRIC_MODEL = 2, 3
_UNREGISTERED = "unregistered grid"


def crs_of(header: Header) -> Any:
    """From the kind of record that the header points to, or else from the other."""
    texts = (data.partition(b"\0")[0].strip(b"' \r\n") for data in [*header.find(WKT), *header.find((b"liblas", 2112))])
    sources: list[tuple[Any, ...]] = [(_from_wkt, text) for text in texts if text]
    keys = [(_from_keys, data, b"".join(header.find(_DOUBLES)[:1])) for data in header.find(_KEYS)[:1]]
    found: list[Any] = []
    problem = None
    for parse, *data in sources + keys if header["encoding"] & CRS_IS_WKT else keys + sources:
        try:
            found += filter(None, [parse(*data)])
        except InputError as error:
            problem = error
    if problem and not found:
        raise problem
    return min(found, key=lambda crs: _UNREGISTERED in crs.name, default=None)


@lru_cache(maxsize=64)  # the tiles of a survey share theirs
def _from_wkt(text: bytes) -> Any:
    return parse_crs(text.decode("utf-8", "replace"))


@lru_cache(maxsize=64)
def _from_keys(directory: bytes, doubles: bytes) -> Any:
    entries = np.frombuffer(directory, "<u2", len(directory) // 8 * 4).reshape(-1, 4)[1:].tolist()
    numbers = np.frombuffer(doubles, "<f8", len(doubles) // 8).tolist()
    keys = {key: value for key, place, _, value in entries if place == 0}
    keys |= {key: numbers[value] for key, place, _, value in entries if place == _DOUBLES[1] and value < len(numbers)}
    horizontal = _horizontal(keys)
    if horizontal is not None and horizontal.is_engineering:
        horizontal = _spelled_out(entries, numbers, horizontal)
    if horizontal is None or len(horizontal.axis_info) > 2:
        return horizontal
    vertical, unit = _registered(keys.get(_VERTICAL)), _unit(keys.get(_VERTICAL_UNIT))
    if vertical is None or not vertical.is_vertical or vertical.is_compound:
        if unit is None:
            return horizontal
        vertical = parse_crs('VERT_CS["unknown height",VERT_DATUM["unknown",2005],UNIT["metre",1]]')
    parts = [horizontal, _in_unit(vertical, unit)]
    name = " + ".join(part.name for part in parts)
    return parse_crs({"type": "CompoundCRS", "name": name, "components": [part.to_json_dict() for part in parts]})


def _horizontal(keys: dict[int, Any]) -> Any:
    model, geodetic, projected = keys.get(_MODEL), _registered(keys.get(_GEODETIC)), _registered(keys.get(_PROJECTED))
    unit = _unit(keys.get(_UNIT), keys.get(_UNIT_SIZE))
    if projected is not None:
        return _in_unit(projected, unit) if projected.is_projected and not projected.is_compound else projected
    if model == _GEOCENTRIC_MODEL:
        return geodetic if geodetic is not None and geodetic.is_geocentric else parse_crs(4978)
    if model == _GEOGRAPHIC_MODEL or (model is None and unit is None and geodetic is not None):
        return geodetic or parse_crs("+proj=longlat +ellps=GRS80 +type=crs")
    return unit and _in_unit(parse_crs(f'LOCAL_CS["{_UNREGISTERED}",UNIT["metre",1]]'), unit)


def _spelled_out(entries: list[list[int]], numbers: list[float], local: Any) -> Any:
    """A projection that has no code, as GDAL reads it from a GeoTIFF with these keys; or else the `local` grid."""
    import rasterio

    by_key = {entry[0]: entry for entry in entries if entry[1] in (0, _DOUBLES[1])}
    kept = [by_key[key] for key in range(_MODEL, _VERTICAL) if key in by_key]
    directory, doubles = np.array([[1, 1, 0, len(kept)], *kept], "<u2"), np.array([*numbers, 0, 0], "<f8")
    # One pixel, whose value is the first byte after the header. Each tag has a type, a count, and a value or offset.
    tags = [(256, 4, 1, 1), (257, 4, 1, 1), (258, 3, 1, 8), (262, 3, 1, 1), (273, 4, 1, 8), (279, 4, 1, 1)]
    tags += [(_KEYS[1], 3, directory.size, 8), (_DOUBLES[1], 12, doubles.size, 8 + directory.nbytes)]
    data = directory.tobytes() + doubles.tobytes()
    tiff = struct.pack("<2sHI", b"II", 42, 8 + len(data)) + data + struct.pack("<H", len(tags))
    tiff += b"".join(struct.pack("<HHII", *tag) for tag in tags) + bytes(4)
    with suppress(InputError, rasterio.errors.RasterioError, rasterio.errors.CRSError), warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        with rasterio.MemoryFile(tiff) as file, file.open(driver="GTiff") as image:
            crs = parse_crs(image.crs.to_wkt()) if image.crs else local
        factors = [each.axis_info[0].unit_conversion_factor for each in (crs, local)]
        if crs.is_projected and np.isclose(factors[0], factors[1], 1e-9, 0):
            description = crs.to_json_dict()
            description.get("source_crs", description)["name"] = _UNREGISTERED
            return parse_crs(description)
    return local


def _registered(code: Any) -> Any:
    try:
        return parse_crs(code) if isinstance(code, int) and 1024 <= code < 32767 else None
    except InputError:  # as the vertical codes of GeoTIFF 1.0, which name a datum
        return None


def _unit(code: Any, metres: Any = None) -> dict[str, Any] | None:
    from pyproj.database import get_units_map

    known = {int(unit.code): (unit.name, unit.conv_factor) for unit in get_units_map("EPSG", "linear").values()}
    name, size = known.get(code, ("unknown", metres))
    return {"type": "LinearUnit", "name": name, "conversion_factor": size} if size and 0 < size < np.inf else None


def _in_unit(crs: Any, unit: dict[str, Any] | None) -> Any:
    """A unit key overrides the unit of the registered system, as for a state plane in feet."""
    if unit is None or np.isclose(crs.axis_info[0].unit_conversion_factor, unit["conversion_factor"], 1e-9, 0):
        return crs
    description = crs.to_json_dict()
    description.pop("id", None)
    description["name"] += f" ({unit['name']})"
    for axis in description["coordinate_system"]["axis"]:
        axis["unit"] = unit
    return parse_crs(description)
