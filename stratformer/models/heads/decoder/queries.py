"""Where the queries come from."""

import torch
from torch import Tensor, nn

from stratformer.models.heads.decoder.layers import Queries, mlp
from stratformer.ops.scenes import reduce_rows


class LearnedQueries(nn.Module):
    """The same queries for every scene."""

    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.content_table = nn.Parameter(torch.randn(count, width))
        self.position_table = nn.Parameter(torch.randn(count, width))

    def forward(self, num_scenes: int) -> Queries:
        return Queries(self.content_table.repeat(num_scenes, 1), self.position_table.repeat(num_scenes, 1))


class SeededQueries(nn.Module):
    """Queries made from their seed points. No weight depends on their number."""

    def __init__(self, channels: int, width: int, seed_features: bool) -> None:
        super().__init__()
        self.position = nn.Sequential(*mlp(width, width, width), nn.ReLU())
        self.content = mlp(channels, width, width) if seed_features else None

    def forward(self, features: Tensor, encoded_xyz: Tensor) -> Queries:
        position = self.position(encoded_xyz)
        return Queries(torch.zeros_like(position) if self.content is None else self.content(features), position)


def likely_things(thing_probability: Tensor, scene: Tensor, num_scenes: int) -> Tensor:
    """The points [N] that are at least half as likely to be a thing as their scene's likeliest.

    For a sure semantic head this is the usual threshold of one half. An unsure one, early in training, still
    leaves every scene some seeds to learn from.
    """
    return thing_probability >= 0.5 * reduce_rows(thing_probability[:, None], scene, num_scenes, "amax")[scene, 0]
