"""Random changes to training points. They act about the origin, with z up; lengths are in the data's units."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, TypeVar

import numpy as np
from pydantic import AfterValidator, Field
from scipy.spatial.transform import Rotation

from stratformer.data.augment.pipeline import Draw
from stratformer.data.points import Points
from stratformer.settings import Fraction, NonNegative, Positive, settings

_WAVES = 3
_Number = TypeVar("_Number")


def _rising(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("it must be a range [low, high]")
    return pair


Range = Annotated[tuple[_Number, _Number], AfterValidator(_rising)]
Degrees = Annotated[NonNegative, Field(le=180)]
Slope = Annotated[NonNegative, Field(le=80)]


@settings()
class Transform(ABC):
    """Applies a change with some probability."""

    probability: Fraction = 1.0

    def __call__(self, points: Points, rng: np.random.Generator, draw: Draw) -> Points:
        return self.apply(points, rng, draw) if rng.random() < self.probability else points

    @abstractmethod
    def apply(self, points: Points, rng: np.random.Generator, draw: Draw) -> Points: ...


@settings()
class Mix(Transform):
    """Overlays a turned part of another scene on the same floor, so that objects are seen out of context (Mix3D)."""

    adds_points: ClassVar[bool] = True
    probability: Fraction = 0.5

    def apply(self, points: Points, rng: np.random.Generator, draw: Draw) -> Points:
        other = draw(rng)
        other = Rotate().apply(replace(other, xyz=other.xyz - _footing(other)), rng, draw)
        other.xyz = other.xyz + _footing(points)
        for name in ("instances", "superpoints"):
            if (own := getattr(points, name)) is not None:
                ids = getattr(other, name)
                fresh = np.unique(ids, return_inverse=True)[1] + max(own.max(), -1) + 1
                setattr(other, name, np.where(ids < 0, -1, fresh) if name == "instances" else fresh)
        return Points.concatenate([points, other])


@settings()
class Thin(Transform):
    """Keeps a random share of the points, as a sparser scan would. The share is uniform on a log scale."""

    keep: Range[Annotated[Positive, Field(le=1)]] = (0.3, 1.0)

    def apply(self, points: Points, rng: np.random.Generator, draw: Draw) -> Points:
        chances = rng.random(len(points))
        return points.take(chances <= max(_log_uniform(rng, self.keep), chances.min()))


@settings()
class Crop(Transform):
    """Keeps the `share` of the points that is nearest to the crop's centre, so that small scenes are cut too."""

    share: Annotated[Positive, Field(le=1)] = 0.6

    def apply(self, points: Points, rng: np.random.Generator, draw: Draw) -> Points:
        distances = np.linalg.norm(points.xyz, axis=1)
        return points.take(distances <= np.quantile(distances, self.share))


@settings()
class Stretch(Transform):
    """Scales heights alone, by a factor that is uniform on a log scale."""

    factor: Range[Positive] = (0.8, 1.25)

    def apply(self, points: Points, rng: np.random.Generator, draw: Draw) -> Points:
        return points.mapped(np.diag([1, 1, _log_uniform(rng, self.factor)]))


@settings()
class Scale(Transform):
    """Scales all axes alike."""

    factor: Range[Positive] = (0.9, 1.1)

    def apply(self, points: Points, rng: np.random.Generator, draw: Draw) -> Points:
        return points.mapped(np.eye(3) * rng.uniform(*self.factor))


@settings()
class Flip(Transform):
    """Mirrors x and y, each with its own probability."""

    x: Fraction = 0.5
    y: Fraction = 0.5

    def apply(self, points: Points, rng: np.random.Generator, draw: Draw) -> Points:
        return points.mapped(np.diag(np.where(rng.random(3) < [self.x, self.y, 0], -1.0, 1.0)))


@settings()
class Rotate(Transform):
    """Turns about the up axis by up to ``degrees`` either way."""

    degrees: Degrees = 180.0

    def apply(self, points: Points, rng: np.random.Generator, draw: Draw) -> Points:
        return _turned(points, np.array([0, 0, 1]), rng.uniform(-self.degrees, self.degrees))


@settings()
class Tilt(Transform):
    """Turns about a random horizontal axis by up to ``degrees``."""

    degrees: Degrees = 5.0

    def apply(self, points: Points, rng: np.random.Generator, draw: Draw) -> Points:
        return _turned(points, _heading(rng), rng.uniform(0, self.degrees))


@settings()
class Terrain(Transform):
    """Puts the scene on a hillside with folds. Points move only vertically, so walls and trees stay upright.

    The hillside is up to ``degrees`` steep. The folds add up to ``fold_degrees``, and repeat every ``wavelength``.
    """

    degrees: Slope = 30.0
    fold_degrees: Slope = 20.0
    wavelength: Range[Positive] = (15.0, 100.0)
    lengths = ("wavelength",)

    def apply(self, points: Points, rng: np.random.Generator, draw: Draw) -> Points:
        xyz = points.xyz.copy()
        xyz[:, 2] += xyz @ (_heading(rng) * math.tan(math.radians(rng.uniform(0, self.degrees))))
        steepness = math.tan(math.radians(rng.uniform(0, self.fold_degrees))) / _WAVES
        for _ in range(_WAVES):
            frequency = 2 * math.pi / _log_uniform(rng, self.wavelength)
            xyz[:, 2] += steepness / frequency * _wave(xyz, _heading(rng) * frequency, rng)
        return replace(points, xyz=xyz)


@settings()
class Elastic(Transform):
    """Moves points along a smooth random field: by ``magnitude`` (standard deviation per axis), varying over ``size``.

    The field is a sum of waves, whose cost does not depend on the scene's extent as that of a noise grid would.
    """

    size: Range[Positive] = (0.8, 4.0)
    magnitude: NonNegative = 0.05
    lengths = ("size", "magnitude")

    def apply(self, points: Points, rng: np.random.Generator, draw: Draw) -> Points:
        sizes = np.array([_log_uniform(rng, self.size) for _ in range(4 * _WAVES)])
        directions = Rotation.random(len(sizes), rng).apply([1, 0, 0])
        waves = [_wave(points.xyz, 2 * math.pi / size * way, rng) for size, way in zip(sizes, directions, strict=True)]
        # Longer waves move points farther, so that all distort about equally.
        amplitudes = rng.normal(size=(len(sizes), 3)) * (sizes / np.linalg.norm(sizes))[:, None]
        return replace(points, xyz=points.xyz + np.array(waves).T @ (amplitudes * math.sqrt(2) * self.magnitude))


@settings()
class Jitter(Transform):
    """Adds Gaussian noise to the coordinates, limited to ``clip`` either way."""

    sigma: NonNegative = 0.005
    clip: Annotated[float, Field(ge=0, allow_inf_nan=True)] = math.inf
    lengths = ("sigma", "clip")

    def apply(self, points: Points, rng: np.random.Generator, draw: Draw) -> Points:
        noise = rng.standard_normal(points.xyz.shape, dtype=np.float32) * self.sigma
        return replace(points, xyz=points.xyz + noise.clip(-self.clip, self.clip))


@settings()
class AutoContrast(Transform):
    """Stretches each colour channel a random part of the way to the full range."""

    probability: Fraction = 0.2

    def apply(self, points: Points, rng: np.random.Generator, draw: Draw) -> Points:
        if (colour := points.attributes.get("colour")) is None:
            return points
        low, spread = colour.min(axis=0), np.ptp(colour, axis=0)
        full = np.divide(colour - low, spread, out=colour.copy(), where=spread > 0)
        return replace(points, attributes=points.attributes | {"colour": colour + (full - colour) * rng.random()})


@settings()
class ColourJitter(Transform):
    """Changes brightness and contrast by up to these shares, shifts each channel, and adds noise. Colour is 0..1."""

    brightness: Fraction = 0.2
    contrast: Fraction = 0.2
    shift: Fraction = 0.05
    noise: Fraction = 0.02

    def apply(self, points: Points, rng: np.random.Generator, draw: Draw) -> Points:
        if (colour := points.attributes.get("colour")) is None:
            return points
        grey = colour.mean()
        colour = grey + (colour - grey) * (1 + rng.uniform(-self.contrast, self.contrast))
        colour *= 1 + rng.uniform(-self.brightness, self.brightness)
        colour += rng.uniform(-self.shift, self.shift, 3).astype(np.float32)
        colour += rng.standard_normal(colour.shape, dtype=np.float32) * self.noise
        return replace(points, attributes=points.attributes | {"colour": colour.clip(0, 1)})


@settings()
class ColourDrop(Transform):
    """Replaces all colour by the ``grey`` level: 0 makes the feature "colour" zero, 0.5 makes "signed_colour" zero."""

    probability: Fraction = 0.2
    grey: Fraction = 0.0

    def apply(self, points: Points, rng: np.random.Generator, draw: Draw) -> Points:
        if (colour := points.attributes.get("colour")) is None:
            return points
        return replace(points, attributes=points.attributes | {"colour": np.full_like(colour, self.grey)})


def _turned(points: Points, axis: np.ndarray, degrees: float) -> Points:
    return points.mapped(Rotation.from_rotvec(axis * math.radians(degrees)).as_matrix())


def _heading(rng: np.random.Generator) -> np.ndarray:
    angle = rng.uniform(0, 2 * math.pi)
    return np.array([math.cos(angle), math.sin(angle), 0])


def _wave(xyz: np.ndarray, wave_vector: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.sin((xyz @ wave_vector + rng.uniform(0, 2 * math.pi)).astype(np.float32))  # float32 sines are vectorised


def _log_uniform(rng: np.random.Generator, interval: Sequence[float]) -> float:
    return math.exp(rng.uniform(math.log(interval[0]), math.log(interval[1])))


def _footing(points: Points) -> np.ndarray:
    """The middle of the points' footprint, at the level of their floor."""
    return np.array([points.xyz[:, 0].mean(), points.xyz[:, 1].mean(), np.quantile(points.xyz[:, 2], 0.01)])
