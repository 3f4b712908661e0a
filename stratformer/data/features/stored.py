"""Features that are read from the file."""

from typing import Any

import numpy as np

from stratformer.data.features.base import Feature
from stratformer.data.fields import describe_fields, scalar_field
from stratformer.errors import InputError
from stratformer.settings import Positive, settings
from stratformer.structures.cloud import PointCloud


class _Stored(Feature):
    def identity(self) -> Any:
        return self.stored if self.fields else f"{self.stored} if any"

    def _column(self, cloud: PointCloud, name: str, source: str) -> np.ndarray:
        if name not in cloud.fields:
            raise lacking(self, f"the field '{name}'", describe_fields(cloud), source)
        return np.where(cloud.missing(name), np.float32("nan"), scalar_field(cloud, name, source).astype(np.float32))


def lacking(feature: Feature, what: str, found: str, source: str) -> InputError:
    return InputError(
        f"{source}: the feature '{feature.key}' needs {what}, but {found}. "
        f"Export the file with it, or use a model trained without '{feature.key}' in data.features."
    )


@settings()
class Colour(_Stored):
    """Red, green and blue in 0..1. If `optional`, points without colour are black."""

    optional: bool = False
    channels = 3
    stored = "colour"

    @property
    def fields(self) -> tuple[str, ...]:
        return () if self.optional else ("colour",)

    def read(self, cloud: PointCloud, source: str) -> np.ndarray:
        if self.optional:
            return cloud.colour() if cloud.has_colour else np.zeros((len(cloud), 3))
        if not cloud.has_colour:
            raise lacking(self, "colour (red, green and blue)", describe_fields(cloud), source)
        colour = cloud.colour()
        colour[cloud.missing("colour")] = np.nan
        return colour


@settings()
class SignedColour(Colour):
    """The same in -1..1."""

    def encode(self, values: np.ndarray, xyz: np.ndarray, voxel_size: float) -> np.ndarray:
        return values * 2 - 1


@settings()
class Intensity(_Stored):
    """Divided by `full` or, without that, relative to the crop's quantiles, so that the sensor does not matter."""

    full: Positive | None = None
    stored = "intensity"
    fields = ("intensity",)

    def read(self, cloud: PointCloud, source: str) -> np.ndarray:
        return self._column(cloud, "intensity", source)

    def encode(self, values: np.ndarray, xyz: np.ndarray, voxel_size: float) -> np.ndarray:
        if self.full:
            return values / self.full
        low, middle, high = np.quantile(values, [0.1, 0.5, 0.9])
        spread = high - low or np.ptp(values) or 1.0
        return ((values - middle) * (2 / spread)).clip(-4, 4)


@settings()
class Returns(_Stored):
    """Is first, is last, and 1 / number of returns. If `optional`, a file without them has single returns."""

    optional: bool = False
    channels = 3
    stored = "returns"

    @property
    def fields(self) -> tuple[str, ...]:
        return () if self.optional else ("return_number", "number_of_returns")

    def read(self, cloud: PointCloud, source: str) -> np.ndarray:
        if self.optional and not ("return_number" in cloud.fields and "number_of_returns" in cloud.fields):
            return np.ones((len(cloud), 3))
        number, count = (self._column(cloud, name, source) for name in ("return_number", "number_of_returns"))
        unknown = np.isnan(number + count)[:, None]
        values = np.stack([number <= 1, number >= count, 1 / np.maximum(count, 1)], axis=1)
        return np.where(unknown, np.float32(1 if self.optional else "nan"), values)


@settings()
class Field(_Stored):
    """Any numeric field, as it is, so scale it to about -1..1 yourself."""

    name: str

    @property
    def stored(self) -> str:
        return f"field:{self.name}"

    @property
    def fields(self) -> tuple[str, ...]:
        return (self.name,)

    def read(self, cloud: PointCloud, source: str) -> np.ndarray:
        return self._column(cloud, self.name, source)
