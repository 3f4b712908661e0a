"""How a query's mask is made from the points' features and centre votes."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stratformer.models.decoder.layers import mlp
from stratformer.ops.pooling import neighbour_sum
from stratformer.ops.scenes import reduce_rows, scene_matmul

# Votes and distances are counted in this many voxels, which keeps both near 1 for objects of common size.
VOTE_VOXELS = 4.0
_SMOOTHING = 0.01  # under the root of a distance, whose slope would be infinite at the seed itself


class MaskShape(NamedTuple):
    """The queries' side of the masks: `embedding` [B, Q, D] and, with centre votes, `bias` and `slope` [B, Q]."""

    embedding: Tensor
    bias: Tensor | None = None
    slope: Tensor | None = None


class MaskField(NamedTuple):
    """The points' side of the masks at one level with n rows.

    Logits are linear in `features` [n, D] and `distances` [n, Q], so the logits of a pooled field are the pooled
    logits. Attention masks therefore never need a pass over all points.
    """

    features: Tensor
    distances: Tensor | None
    offsets: Tensor
    scene: Tensor

    def logits(self, shape: MaskShape) -> Tensor:
        """[n, Q]"""
        logits = scene_matmul(self.features, shape.embedding.mT, self.offsets)
        if self.distances is None or shape.bias is None or shape.slope is None:
            return logits
        bias, slope = shape.bias.index_select(0, self.scene), shape.slope.index_select(0, self.scene)
        return torch.addcmul(logits + bias, slope, self.distances, value=-1)

    def pooled(self, down: Tensor, offsets: Tensor, scene: Tensor) -> MaskField:
        """The field one level up, without gradient: the mean over the rows `down` [m, k], where -1 is none."""
        present = (down >= 0).to(self.features.dtype)
        weights = present / present.sum(1, keepdim=True)
        distances = None if self.distances is None else neighbour_sum(self.distances.detach(), down, weights)
        return MaskField(neighbour_sum(self.features.detach(), down, weights), distances, offsets, scene)


class QueryHeads(nn.Module):
    """Read class logits, the shape of the mask and its expected IoU off the queries [B, Q, D]."""

    def __init__(self, width: int, num_things: int, centre_votes: bool, iou_scores: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.classes = nn.Linear(width, num_things + 1)
        self.embedding = mlp(width, width, width)
        self.falloff = nn.Linear(width, 2) if centre_votes else None
        self.iou = mlp(width, width, 1) if iou_scores else None
        if self.falloff is not None:  # a mask starts as a ball around its seed's vote
            nn.init.zeros_(self.falloff.weight)
            nn.init.constant_(self.falloff.bias, 3.0)

    def forward(self, queries: Tensor) -> tuple[Tensor, MaskShape, Tensor | None]:
        queries = self.norm(queries)
        shape = MaskShape(full_precision(self.embedding(queries)))
        if self.falloff is not None:
            bias, slope = full_precision(self.falloff(queries)).unbind(-1)
            shape = MaskShape(shape.embedding, bias, F.softplus(slope))
        return self.classes(queries), shape, None if self.iou is None else self.iou(queries).squeeze(-1)


def full_precision(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def seed_distances(centres: Tensor, seeds: Tensor, offsets: Tensor) -> Tensor:
    """Distances [N, Q] from each of `centres` [N, 3] to those of the `seeds` [B, Q] of its scene."""
    # |a - b|^2 as one product avoids an [N, Q, 3] tensor. It cancels, hence float64.
    points = centres.double()
    squares, ones = points.square().sum(1, keepdim=True), torch.ones_like(points[:, :1])
    at_seeds = torch.cat([-2 * points, ones, squares + _SMOOTHING], dim=1).index_select(0, seeds.flatten())
    squared = scene_matmul(torch.cat([points, squares, ones], dim=1), at_seeds.unflatten(0, seeds.shape).mT, offsets)
    return squared.to(centres.dtype).sqrt()


def number_segments(superpoints: Tensor, scene: Tensor) -> Tensor:
    """Number the superpoints across the batch, below N. A point with a negative id is a segment of its own."""
    order = superpoints.argsort(stable=True)
    ids, scenes = superpoints[order], scene[order]
    starts = (ids != ids.roll(1)) | (scenes != scenes.roll(1)) | (ids < 0)
    numbers = starts.cumsum(0)
    return torch.empty_like(order).scatter(0, order, numbers - numbers[:1])


def share_in_segments(values: Tensor, segments: Tensor, pooling: str) -> Tensor:
    """Replace each row of `values` [N, C] by the "mean" or "max" over its segment."""
    pooled = reduce_rows(values, segments, values.shape[0], "amax" if pooling == "max" else "mean")
    return pooled.index_select(0, segments)
