"""The options of the query decoder."""

from typing import Annotated, Literal

from pydantic import Field

from stratformer.settings import Count, Fraction, NonNegative, Positive, require, settings


@settings("decoder")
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

    num_queries: Count = 64
    queries: Literal["things", "points", "learned"] = "things"
    seed_features: bool = True
    centre_votes: bool = True
    iou_scores: bool = True
    width: Count = 64
    heads: Count = 4
    feedforward: Count = 256
    rounds: Count = 1
    shared_rounds: bool = True
    level_embedding: bool = False
    pre_norm: bool = False
    dropout: Annotated[Fraction, Field(lt=1)] = 0.0
    position_voxels: Annotated[Positive, Field(ge=1)] | None = 32.0
    fourier_scale: NonNegative = 1.0
    superpoints: Literal["mean", "max"] | None = None
    max_keys: list[Count] | None = None

    def __post_init__(self) -> None:
        require(
            self.width % self.heads == 0 and self.width % 2 == 0,
            f"The decoder's width {self.width} must be even and a multiple of its {self.heads} heads.",
        )
        require(
            self.queries != "learned" or not (self.seed_features or self.centre_votes),
            "Learned queries have no seed: set the decoder's seed_features and centre_votes to false.",
        )
