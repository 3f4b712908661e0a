"""An augmentation that makes clutter, by pasting objects from other training scenes."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
from pydantic import Field
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation

from stratformer.data.augment.pipeline import Draw
from stratformer.data.augment.placement import (
    Body,
    HeightMap,
    frame_around,
    ground_under,
    hidden_from_origin,
    subsample,
    support_normal,
)
from stratformer.data.augment.transforms import Degrees, Range
from stratformer.data.points import NORMALS, Points
from stratformer.settings import Fraction, Positive, Whole, require, settings

_LEAST_POINTS = 16  # a smaller object is a sliver at the edge of a crop
_GROUND_POINTS = 2048


@settings()
class PasteObjects:
    """Stand objects of other scenes beside, against and on top of a scene's own. Scenes without instances pass through.

    All lengths follow from the objects' sizes, so the same settings serve cups and cars.

    Attributes:
        count: the least and the most objects to add.
        up: "axis" for the data's up axis, or "plane" for the normal of each scene's dominant background plane.
        touching: the share of objects that are pushed against another.
        stacked: the share that are dropped onto another. The rest stand apart.
        leaning: the share that are tilted, by up to `tilt` degrees.
        tilt: see `leaning`.
        spin: the largest turn about the up direction, in degrees. Keep it small for single views.
        scale: the range of an object's scale factor.
        stretch: each axis is further scaled by up to this fraction.
        recolour: the share of objects that get other colours.
        single_view: the scenes were seen from one sensor at the origin of their coordinates. Objects then keep
            facing it, and points that they hide are removed.
    """

    count: Range[Whole] = (0, 6)
    up: Literal["axis", "plane"] = "axis"
    touching: Fraction = 0.4
    stacked: Fraction = 0.1
    leaning: Fraction = 0.0
    tilt: Degrees = 30.0
    spin: Degrees = 180.0
    scale: Range[Positive] = (0.8, 1.2)
    stretch: Annotated[Fraction, Field(le=0.9)] = 0.1
    recolour: Fraction = 0.5
    single_view: bool = False

    adds_points = in_file_frame = True

    def __post_init__(self) -> None:
        require(self.touching + self.stacked <= 1, "data.augment.paste: touching and stacked add up to more than 1.")

    def __call__(self, points: Points, rng: np.random.Generator, draw: Draw) -> Points:
        """Return `points` with objects from `draw(rng)`, which gives a random training scene."""
        count = int(rng.integers(self.count[0], self.count[1] + 1))
        if count == 0 or points.instances is None or (points.instances < 0).sum() < _LEAST_POINTS:
            return points
        frame = self._frame(points, rng)
        scene = _Scene(replace(points, xyz=points.xyz @ frame.T, rows=None), rng)
        for donor in self._donors(count, rng, draw):
            self._place(donor, scene, rng)
        if len(scene.parts) == 1:
            return points
        pasted = scene.finish(self.single_view)
        return replace(pasted, xyz=pasted.xyz @ frame)

    def _frame(self, points: Points, rng: np.random.Generator) -> np.ndarray:
        """The rotation that makes z the up direction."""
        assert points.instances is not None
        background = points.instances < 0
        if self.up == "axis" or background.sum() < _LEAST_POINTS:
            return np.eye(3)
        above = np.zeros(3) if self.single_view or background.all() else points.xyz[~background].mean(0)
        return frame_around(support_normal(points.xyz[background], above, rng))

    def _donors(self, count: int, rng: np.random.Generator, draw: Draw) -> Iterator[Points]:
        """Up to `count` upright objects. Where objects are rare, the search gives up after `count` scenes."""
        for _ in range(count):
            source = draw(rng)
            assert source.instances is not None
            ids, sizes = np.unique(source.instances[source.instances >= 0], return_counts=True)
            frame = self._frame(source, rng)
            for chosen in rng.permutation(ids[sizes >= _LEAST_POINTS])[:count]:
                donor = source.take(source.instances == chosen)
                yield replace(donor, xyz=donor.xyz @ frame.T)
                count -= 1
            if count == 0:
                return

    def _place(self, donor: Points, scene: "_Scene", rng: np.random.Generator) -> None:
        """Add `donor` to the scene, unless the chosen spot has no room or no ground."""
        start, on_object = scene.pick_spot(rng)
        body = self._posed(donor.xyz, start, rng)
        if body.diameter == 0:
            return
        heights = HeightMap(scene.obstacles(), start, body)
        kind, angle = rng.random(), rng.uniform(0, 2 * np.pi)
        position: np.ndarray | None = start
        if kind >= self.stacked or not on_object:
            gap = 0.0 if kind < self.stacked + self.touching else rng.uniform(0.1, 0.8) * body.diameter
            position = heights.slide_free(np.array([np.cos(angle), np.sin(angle)]), gap)
        ground = None if position is None else ground_under(scene.ground, position, body.diameter)
        if position is None or ground is None:
            return
        shift = np.append(position, heights.resting_height(position, ground))
        attributes = dict(donor.attributes)
        if NORMALS in attributes:  # Zeros are estimated anew.
            attributes[NORMALS] = np.zeros_like(attributes[NORMALS])
        if "colour" in attributes and rng.random() < self.recolour:
            attributes["colour"] = _recoloured(attributes["colour"], rng)
        scene.add(replace(donor, xyz=body.xyz + shift, attributes=attributes), lambda xyz: heights.covered(xyz, shift))

    def _posed(self, xyz: np.ndarray, destination: np.ndarray, rng: np.random.Generator) -> Body:
        """The object with a random size, turn and tilt."""
        centre = np.append(xyz[:, :2].mean(0), xyz[:, 2].min())
        seen_from, seen_at = (np.arctan2(xy[1], xy[0]) if self.single_view else 0.0 for xy in (centre, destination))
        # With x along the line of sight, a mirror in y leaves the same side facing the sensor.
        size = rng.uniform(self.scale[0], self.scale[1]) * rng.uniform(1 - self.stretch, 1 + self.stretch, 3)
        size[1] *= rng.choice([-1, 1])
        turn = seen_at + np.radians(rng.uniform(-self.spin, self.spin))
        upright = (xyz - centre) @ (_about_z(turn) @ np.diag(size) @ _about_z(-seen_from)).T
        tilt = np.radians(rng.uniform(0, self.tilt)) if rng.random() < self.leaning else 0.0
        lean = Rotation.from_rotvec(tilt * _about_z(rng.uniform(0, 2 * np.pi))[:, 0]).as_matrix()
        # Scans miss undersides, so an object counts as solid down to the level of its lowest point.
        return Body(upright @ lean.T, (upright * [1, 1, 0]) @ lean.T)


class _Scene:
    """A scene with z up, and the objects that were added so far."""

    def __init__(self, points: Points, rng: np.random.Generator) -> None:
        assert points.instances is not None
        self.parts, self.kept = [points], [np.ones(len(points), dtype=bool)]
        self.ground = subsample(points.xyz[points.instances < 0], _GROUND_POINTS, rng)
        self.objects = [points.xyz[points.instances >= 0]]
        self.next_instance = points.instances.max() + 1
        self.next_superpoint = 0 if points.superpoints is None else points.superpoints.max() + 1

    def obstacles(self) -> np.ndarray:
        return np.concatenate(self.objects)

    def pick_spot(self, rng: np.random.Generator) -> tuple[np.ndarray, bool]:
        """The xy of a point of an object or, if there is none, of the ground; and which of the two it is."""
        obstacles = self.obstacles()
        points = obstacles if len(obstacles) else self.ground
        return points[rng.integers(len(points)), :2], len(obstacles) > 0

    def add(self, part: Points, covers: Callable[[np.ndarray], np.ndarray]) -> None:
        self.kept = [kept & ~covers(other.xyz) for kept, other in zip(self.kept, self.parts, strict=True)]
        part = replace(part, instances=np.full(len(part), self.next_instance))
        self.next_instance += 1
        if part.superpoints is not None:
            superpoints = self.next_superpoint + np.unique(part.superpoints, return_inverse=True)[1]
            part, self.next_superpoint = replace(part, superpoints=superpoints), superpoints.max() + 1
        self.parts.append(part)
        self.kept.append(np.ones(len(part), dtype=bool))
        self.objects.append(part.xyz)

    def finish(self, single_view: bool) -> Points:
        points, kept = Points.concatenate(self.parts), np.concatenate(self.kept)
        if single_view:
            assert points.instances is not None
            # The distance to the fourth neighbour is about the side of the patch that a point stands for.
            spacing = float(np.median(cKDTree(self.objects[-1]).query(self.objects[-1][::4], [5])[0]))
            if spacing > 0:
                kept &= ~hidden_from_origin(points.xyz, points.instances >= 0, spacing)
        return points.take(kept)


def _about_z(angle: float) -> np.ndarray:
    cos, sin = np.cos(angle), np.sin(angle)
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])


def _recoloured(colour: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Colours [n, 3] with the channels shuffled, the texture faded or not, and another mean."""
    colour = colour[:, rng.permutation(3)]
    mean = colour.mean(0)
    new_mean = mean * rng.uniform(0.5, 1.3) + rng.normal(0, 0.08, 3)
    return (new_mean + (colour - mean) * rng.uniform(0.2, 1.3)).clip(0, 1).astype(np.float32)
