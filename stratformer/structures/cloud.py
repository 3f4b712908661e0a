"""A point cloud as files hold it: float64 coordinates and named per-point fields."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np

from stratformer.errors import InputError

CHANNELS = ("red", "green", "blue")
# A file whose colour or intensity had to be rescaled keeps the original values under this prefix.
STORED_PREFIX = "stored_"
# Without a grid, a few points may really lie at the origin, as the corner that several faces of a model share.
LEAST_FILLER_ROWS = 8
_SPLAT_CHANNELS = ("f_dc_0", "f_dc_1", "f_dc_2")
_SPLAT_FACTOR = 0.28209479177387814  # the spherical harmonic of degree 0
_JOINED_COLOUR = ("rgb", "rgba", "color", "colour", "colors", "colours")
_SYNONYMS = {
    **{name: channel for channel in CHANNELS for name in (channel[0], f"color{channel}", f"diffuse{channel}")},
    **{f"normal{axis}": f"n{axis}" for axis in "xyz"},
}


@lru_cache(maxsize=4096)
def field_key(name: str) -> str:
    """The form in which names are compared: ``scalar_Return_Number`` and ``ReturnNumber`` give the same key."""
    key = re.sub(r"[\s_]+", "", name.strip().casefold().removeprefix("scalar_"))
    return _SYNONYMS.get(key, key)


class Fields(MutableMapping[str, np.ndarray]):
    """Arrays by name. Names keep their spelling; look-ups ignore case, blanks, underscores and a ``scalar_`` prefix."""

    def __init__(self, arrays: Mapping[str, np.ndarray] | None = None) -> None:
        self._arrays = {name: np.asarray(values) for name, values in (arrays or {}).items()}

    def spelling(self, name: str) -> str | None:
        """The stored name that `name` stands for, or None. An exact match comes first."""
        if name in self._arrays:
            return name
        return next((stored for stored in self._arrays if field_key(stored) == field_key(name)), None)

    def __getitem__(self, name: str) -> np.ndarray:
        stored = self.spelling(name)
        if stored is None and field_key(name) in CHANNELS and len(colour_fields(self)) == 1:
            return stored_colour(self)[:, CHANNELS.index(field_key(name))]  # of a packed or [N, 3] colour
        return self._arrays[stored or name]

    def __setitem__(self, name: str, values: np.ndarray) -> None:
        self._arrays[self.spelling(name) or name] = np.asarray(values)

    def __delitem__(self, name: str) -> None:
        del self._arrays[self.spelling(name) or name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return f"Fields({', '.join(f'{name}: {values.dtype}' for name, values in self.items())})"


class Units(NamedTuple):
    """Metres per unit of x and y, and of z. Of "geographic" coordinates, `horizontal` is degrees per unit."""

    horizontal: float
    vertical: float
    kind: Literal["projected", "geographic", "geocentric"] = "projected"

    @classmethod
    def of(cls, crs: Any) -> Units | None:
        """Those of a pyproj CRS. Heights for which it has no axis share the unit of x and y, or are in metres."""
        factors = [axis.unit_conversion_factor for axis in crs.axis_info] if crs is not None else []
        if len(factors) < 2 or not all(0 < factor < np.inf for factor in factors):
            return None
        if crs.is_geographic:
            return cls(float(np.degrees(factors[0])), factors[2] if len(factors) > 2 else 1.0, "geographic")
        return cls(factors[0], factors[-1], "geocentric" if crs.is_geocentric else "projected")


class PointCloud:
    """Points in file order.

    Args:
        xyz: [N, 3] coordinates, kept as float64. Rows may be non-finite.
        fields: arrays of N rows, with the values and types that the file stores.
        colour_scale: the stored value of full brightness: 1, 255 or 65535. By default it follows from the values.
            Readers pass a function, so that all chunks of a file agree and only users of colour pay for finding it.
        crs: the coordinate reference system, in any form that pyproj takes, such as "EPSG:2154".
        no_data: for each field that declares one, the value that stands for "nothing here".
        header: the file's own header, from which a writer of the same format takes its settings (LAS: scale, records).
    """

    def __init__(
        self,
        xyz: np.ndarray,
        fields: Mapping[str, np.ndarray] | None = None,
        *,
        colour_scale: float | Callable[[], float] | None = None,
        crs: Any = None,
        no_data: Mapping[str, Any] | None = None,
        header: Any = None,
    ) -> None:
        with np.errstate(invalid="ignore"):  # files may hold signalling NaNs
            self.xyz = np.asarray(xyz, dtype=np.float64)
        self.fields = Fields(fields)
        self.crs = None if crs is None else parse_crs(crs)
        self.no_data = dict(no_data or {})
        self.header = header
        self._colour_scale = colour_scale
        if self.xyz.ndim != 2 or self.xyz.shape[1] != 3:
            raise InputError(f"xyz must have the shape [N, 3], not {list(self.xyz.shape)}.")
        for name, values in self.fields.items():
            if values.shape[:1] != (len(self),):
                raise InputError(f"Field {name!r} has the shape {list(values.shape)}; it needs {len(self)} rows.")

    def __len__(self) -> int:
        return len(self.xyz)

    def __repr__(self) -> str:
        return f"PointCloud({len(self)} points, {self.fields})"

    def select(self, rows: np.ndarray | slice) -> PointCloud:
        """The given rows (indices, a mask or a slice), with the colour scale of the whole."""
        if self._colour_scale is None and self.has_colour:
            self._colour_scale = self.colour_scale
        return self._like(self.xyz[rows], {name: values[rows] for name, values in self.fields.items()})

    def with_fields(self, fields: Mapping[str, np.ndarray]) -> PointCloud:
        """The same points with these fields in place of their own."""
        return self._like(self.xyz, fields)

    def with_xyz(self, xyz: np.ndarray) -> PointCloud:
        """The same rows and fields at other coordinates."""
        return self._like(xyz, self.fields)

    @property
    def units(self) -> Units | None:
        """What the CRS says of the coordinates; None if that is unknown."""
        return Units.of(self.crs)

    def missing(self, name: str) -> np.ndarray:
        """[N] bool: the rows in which a field, or "colour", holds NaN or its declared no-data value."""
        if name == "colour":
            names = [*colour_fields(self.fields), STORED_PREFIX + "red"]
            # The bits of a packed colour may spell NaN.
            channels = [name for name in names if name in self.fields and not _is_packed(name, self.fields[name])]
            return np.any([np.zeros(len(self), bool), *map(self._missing, channels)], axis=0)
        return self._missing(name)

    def _missing(self, name: str) -> np.ndarray:
        values = self.fields[name]
        missing = values != values
        if (declared := self.no_data.get(self.fields.spelling(name) or name)) is not None:
            missing |= values == declared
        return missing.any(axis=tuple(range(1, missing.ndim)))

    @staticmethod
    def concatenate(clouds: Iterable[PointCloud]) -> PointCloud:
        """Joins parts of one file. The first gives the field names, colour scale and header."""
        first, *others = parts = list(clouds)
        if not others:
            return first
        fields = {name: np.concatenate([part.fields[name] for part in parts]) for name in first.fields}
        return first._like(np.concatenate([part.xyz for part in parts]), fields)

    def _like(self, xyz: np.ndarray, fields: Mapping[str, np.ndarray]) -> PointCloud:
        scale = self._colour_scale
        return PointCloud(xyz, fields, colour_scale=scale, crs=self.crs, no_data=self.no_data, header=self.header)

    @property
    def has_colour(self) -> bool:
        return bool(colour_fields(self.fields))

    @property
    def colour_scale(self) -> float:
        """The stored value of full brightness."""
        if callable(self._colour_scale):
            return self._colour_scale()
        return self._colour_scale or colour_scale_of([self.fields])

    def colour(self) -> np.ndarray:
        """[N, 3] float32 in 0..1, the same whether the file stores 8 bits, 16 bits, floats or a packed value."""
        stored, scale = stored_colour(self.fields), self.colour_scale
        colour = np.nan_to_num(stored.astype(np.float32))
        if scale == 65535:
            # Writers widen 8 bits by 256 or by 257. The high byte is the original in both cases.
            colour, scale = np.floor(colour / 256), 255
        return np.clip(colour, 0, scale) / np.float32(scale)


def parse_crs(description: Any) -> Any:
    import pyproj  # slow to import, and most indoor scans have no CRS

    try:
        return pyproj.CRS.from_user_input(description)
    except pyproj.exceptions.CRSError as error:
        raise InputError(f"{str(description)[:60]!r} is not a coordinate reference system.") from error


def blank_filler(xyz: np.ndarray) -> np.ndarray:
    """[N, 3] with NaN in place of the 0, 0, 0 rows that a scanner writes where it had no return."""
    at_origin = (xyz[:, 0] == 0) & (xyz[:, 1] == 0) & (xyz[:, 2] == 0)
    return np.where(at_origin[:, None], np.nan, xyz) if at_origin.sum() >= LEAST_FILLER_ROWS else xyz


def colour_fields(fields: Fields) -> list[str]:
    """The fields that hold colour: three channels, one packed or [N, 3] field, a Gaussian splat's three, or none."""
    if names := _triple(fields, CHANNELS):
        return names
    for name in filter(None, map(fields.spelling, _JOINED_COLOUR)):
        values = fields[name]
        if values.dtype.kind in "uif" and (_is_packed(name, values) or values.shape[1:] in ((3,), (4,))):
            return [name]
    return _triple(fields, _SPLAT_CHANNELS)


def _triple(fields: Fields, wanted: Iterable[str]) -> list[str]:
    found = map(fields.spelling, wanted)
    names = [name for name in found if name and fields[name].ndim == 1 and fields[name].dtype.kind in "uif"]
    return names if len(names) == 3 else []


def _is_packed(name: str, values: np.ndarray) -> bool:
    return values.ndim == 1 and field_key(name) in ("rgb", "rgba") and values.dtype.itemsize >= 4


def is_splat_colour(names: list[str]) -> bool:
    return bool(names) and field_key(names[0]) == field_key(_SPLAT_CHANNELS[0])


def stored_colour(fields: Fields) -> np.ndarray:
    """[N, 3] colour on the file's own scale."""
    names = colour_fields(fields)
    if not names:
        raise InputError(f"The cloud has no colour. Its fields are: {', '.join(fields) or 'none'}.")
    if len(names) == 3:
        channels = np.stack([fields[name] for name in names], axis=1)
        return np.clip(0.5 + _SPLAT_FACTOR * channels, 0, 1) if is_splat_colour(names) else channels
    values = fields[names[0]]
    return values[:, :3] if values.ndim == 2 else unpack_colour(values)[:, :3]


def unpack_colour(packed: np.ndarray) -> np.ndarray:
    """[N, 4] uint8 red, green, blue and alpha from PCL's 0xAARRGGBB, stored as an integer or in a float32's bits."""
    bits = packed.astype(np.float32).view(np.uint32) if packed.dtype.kind == "f" else packed.astype(np.uint32)
    return np.stack([bits >> shift for shift in (16, 8, 0, 24)], axis=1).astype(np.uint8)


def colour_scale_of(chunks: Iterable[Fields]) -> float:
    """Full brightness for a file given in chunks. Types do not tell: many LAS files keep 8 bits in 16-bit fields."""
    scale = 1.0
    for fields in chunks:
        stored = stored_colour(fields)
        if stored.dtype == np.uint8:
            return 255.0
        brightest = stored.max(initial=0, where=np.isfinite(stored))
        if brightest >= 256:
            return 65535.0
        if brightest > 1.5 or stored.dtype == np.uint16:  # float colour may overshoot 1 a little
            scale = 255.0
    return scale
