"""How a query's mask is made from the points' features and centre votes."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stratformer.models.heads.decoder.layers import mlp
from stratformer.ops.fused.pooling import neighbour_sum
from stratformer.ops.scenes import reduce_rows, scene_matmul, scene_outer

# Votes and distances are counted in this many voxels, which keeps both near 1 for objects of common size.
VOTE_VOXELS = 4.0
_SMOOTHING = 0.01  # under the root of a distance, whose slope would be infinite at the anchor itself


class MaskShape(NamedTuple):
    """The queries' side of the masks: `embedding` [B, Q, D] and, with centre votes, `bias` and `slope` [B, Q]."""

    embedding: Tensor
    bias: Tensor | None = None
    slope: Tensor | None = None


class MaskField(NamedTuple):
    """The points' side of the masks at one level with n rows: `features` [n, D] and `votes` [n, 3] in `VOTE_VOXELS`.

    Without votes, the logits of a pooled field are the pooled logits, so attention masks need no pass over all points.
    """

    features: Tensor
    votes: Tensor | None
    offsets: Tensor
    scene: Tensor

    def logits(self, shape: MaskShape, anchors: Tensor | None) -> Tensor:
        """[n, Q]. With votes, they fall with the distance from a point's vote to each query's anchor [B, Q, 3]."""
        logits = scene_matmul(self.features, shape.embedding.mT, self.offsets)
        if self.votes is None or anchors is None or shape.bias is None or shape.slope is None:
            return logits
        bias, slope = shape.bias.index_select(0, self.scene), shape.slope.index_select(0, self.scene)
        return torch.addcmul(logits + bias, slope, _distances(self.votes, anchors, self.offsets), value=-1)

    def recentre(self, anchors: Tensor, logits: Tensor) -> Tensor:
        """Move each anchor [B, Q, 3] to the mean vote inside its mask [n, Q]. That of an empty mask stays.

        Seeds tend to lie at the edges of objects, where votes are worst. This draws an object's queries together.
        """
        assert self.votes is not None
        weights = (logits.detach() / 2).tanh().clamp_min(0)
        sums = scene_outer(weights, F.pad(self.votes, (0, 1), value=1.0), self.offsets)
        return (sums[..., :3] + anchors) / (sums[..., 3:] + 1)

    def pooled(self, down: Tensor, offsets: Tensor, scene: Tensor) -> MaskField:
        """The field one level up, without gradient: the mean over the rows of `down`, as in `LevelFeatures`."""

        def mean(values: Tensor) -> Tensor:
            if down.ndim == 1:
                return reduce_rows(values.detach(), down.long(), scene.shape[0], "mean")
            present = (down >= 0).to(self.features.dtype)
            return neighbour_sum(values.detach(), down.int(), present / present.sum(1, keepdim=True))

        return MaskField(mean(self.features), None if self.votes is None else mean(self.votes), offsets, scene)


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
            with torch.no_grad():
                self.falloff.bias.copy_(torch.tensor([3.0, 2.5]))

    def forward(self, queries: Tensor) -> tuple[Tensor, MaskShape, Tensor | None]:
        queries = self.norm(queries)
        shape = MaskShape(full_precision(self.embedding(queries)))
        if self.falloff is not None:
            bias, slope = full_precision(self.falloff(queries)).unbind(-1)
            shape = MaskShape(shape.embedding, bias, F.softplus(slope))
        return self.classes(queries), shape, None if self.iou is None else self.iou(queries).squeeze(-1)


def full_precision(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _distances(points: Tensor, anchors: Tensor, offsets: Tensor) -> Tensor:
    """Distances [n, Q] from each of `points` [n, 3] to the `anchors` [B, Q, 3] of its scene."""
    # |a - b|^2 as one product avoids an [n, Q, 3] tensor. It cancels, hence float64.
    a, b = points.double(), anchors.double()
    left = torch.cat([a, a.square().sum(1, keepdim=True), torch.ones_like(a[:, :1])], dim=1)
    right = torch.cat([-2 * b, torch.ones_like(b[..., :1]), b.square().sum(2, keepdim=True) + _SMOOTHING], dim=2)
    return scene_matmul(left, right.mT, offsets).to(points.dtype).sqrt()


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
