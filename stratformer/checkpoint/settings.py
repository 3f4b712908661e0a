"""The settings that a checkpoint stores for applying and scoring its model."""

from __future__ import annotations

import math
from dataclasses import field
from typing import Annotated, Any, Literal

from pydantic import Field

from stratformer.settings import Count, Fraction, NonNegative, Positive, Whole, settings


@settings("tiling")
class Tiling:
    """How a scene is cut.

    Attributes:
        max_points: most voxels in a tile, margins included. A scene within it is not cut.
        overlap: a tile's margin on each side, as a fraction of its width.
        shift: moves the grid by this many voxels along each axis, to see how much a result depends on the seams.
    """

    max_points: Count = 80_000
    overlap: Annotated[Fraction, Field(le=0.5)] = 0.15
    shift: NonNegative = 0.0

    def with_changes(self, max_points: int | None = None, overlap: float | None = None) -> Tiling:
        """A copy in which the given settings are replaced."""
        max_points = self.max_points if max_points is None else max_points
        return Tiling(max_points, self.overlap if overlap is None else overlap, self.shift)

    @property
    def full_width(self) -> float:
        """The side of a flat, fully occupied tile that fills the budget."""
        return math.sqrt(self.max_points)

    def margin(self, width: float = math.inf) -> float:
        """The margin of a tile of this width; by default the widest margin that any tile has."""
        return self.overlap * min(width, self.full_width)


@settings("instances")
class InstanceSettings:
    """How queries become objects.

    Attributes:
        max_masks: the most (mask, class) pairs returned for AP. None: as many as there are masks.
        duplicate_iou: a mask is dropped if its IoU with a better one exceeds this. None keeps duplicates.
        split_distance: cut each mask into the parts that are connected at this distance, in the data's unit.
            None keeps masks whole, as occluded objects need.
        min_score: a mask that scores lower gives no object in the panoptic labelling.
        max_overlap: nor does a mask of which better objects already cover a larger share.
        min_object_voxels: a smaller connected patch of the panoptic labelling takes the label of its surroundings.
    """

    max_masks: Count | None = 100
    duplicate_iou: Fraction | None = 0.5
    split_distance: Positive | None = None
    min_score: Fraction = 0.3
    max_overlap: Fraction = 0.3
    min_object_voxels: Count = 10


@settings("evaluation")
class EvaluationSettings:
    """How a split is scored.

    Attributes:
        protocol: the name of the passes over each tile.
        min_instance_points: smaller instances do not count toward AP.
        metrics: the user's own metrics by name, each with its `_target_`.
    """

    protocol: Literal["single", "tta", "voting"] = "single"
    min_instance_points: Whole = 100
    metrics: dict[str, dict[str, Any] | None] = field(default_factory=dict)
