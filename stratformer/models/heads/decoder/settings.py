"""The options of the query decoder."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stratformer._settings import require, require_between, require_choice, require_counts


@dataclass
class DecoderSettings:
    """The defaults learn from few scenes; configs/model/mask3d.yaml holds Mask3D's recipe.

    Attributes:
        num_queries: per scene. It may change after training, unless the queries are learned.
        queries: "things" (sampled among the points predicted as things), "points" (among all) or "learned".
        seed_features: a sampled query starts from its seed's features rather than from zero.
        centre_votes: points vote for their object's centre, and a mask fades with a vote's distance from those inside.
        iou_scores: a query predicts the IoU of its mask, which then scores it.
        width: of queries, keys and mask features.
        heads: of each attention.
        feedforward: hidden width of each feed-forward network.
        rounds: passes over the backbone's levels, each from the coarsest to level 1.
        shared_rounds: all rounds use the same weights.
        level_embedding: add a learned vector to the keys of each level.
        pre_norm: normalise the input of each branch rather than the residual sum.
        dropout: on attention weights, in the feed-forward networks and on each branch.
        position_voxels: the unit of the position encoding, in voxels. None makes it each scene's bounding box,
            which suits only scenes that are as large in training as in use.
        fourier_scale: standard deviation of the position encoding's frequencies, in cycles per unit.
        superpoints: "mean" or "max" pools mask features over the batch's superpoints; None leaves points apart.
        max_keys: in training, the most keys that a scene offers at each attended level, coarsest first.
    """

    num_queries: int = 64
    queries: str = "things"
    seed_features: bool = True
    centre_votes: bool = True
    iou_scores: bool = True
    width: int = 64
    heads: int = 4
    feedforward: int = 256
    rounds: int = 1
    shared_rounds: bool = True
    level_embedding: bool = False
    pre_norm: bool = False
    dropout: float = 0.0
    position_voxels: float | None = 32.0
    fourier_scale: float = 1.0
    superpoints: str | None = None
    max_keys: Sequence[int] | None = None

    def __post_init__(self) -> None:
        require_counts(num_queries=self.num_queries, rounds=self.rounds)
        require_counts(width=self.width, heads=self.heads, feedforward=self.feedforward)
        require_between(0, 0.99, dropout=self.dropout)
        require_between(0, math.inf, fourier_scale=self.fourier_scale)
        if self.position_voxels is not None:
            require_between(1, math.inf, position_voxels=self.position_voxels)
        require_choice("queries", self.queries, ("things", "points", "learned"))
        require_choice("superpoints", self.superpoints, (None, "mean", "max"))
        require(
            self.width % self.heads == 0 and self.width % 2 == 0,
            f"The decoder's width {self.width} must be even and a multiple of its {self.heads} heads.",
        )
        require(
            self.queries != "learned" or not (self.seed_features or self.centre_votes),
            "Learned queries have no seed: set the decoder's seed_features and centre_votes to false.",
        )
        if self.max_keys is not None:
            require(
                isinstance(self.max_keys, Sequence) and all(isinstance(n, int) and n > 0 for n in self.max_keys),
                f"max_keys must be a list with one positive count per attended level, got {self.max_keys!r}.",
            )
            self.max_keys = list(self.max_keys)
