"""The default head for a class per point."""

from torch import nn

from stratformer.layers.linear import Linear
from stratformer.layers.norm import point_norm


class SemanticHead(nn.Sequential):
    """[N, channels] -> logits [N, num_classes]."""

    def __init__(self, channels: int, num_classes: int, norm: str = "layer") -> None:
        super().__init__(
            Linear(channels, channels), point_norm(norm, channels), nn.ReLU(inplace=True), Linear(channels, num_classes)
        )
