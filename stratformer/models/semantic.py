"""A class for every point."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from stratformer.geometry.builder import GeometryBuilder
from stratformer.layers.linear import Linear
from stratformer.layers.norm import point_norm
from stratformer.models.backbones.stratified.layout import check_integer
from stratformer.models.backbones.stratified.network import StratifiedBackbone
from stratformer.models.plugins import build, plain
from stratformer.structures.batch import PointBatch


class SemanticHead(nn.Sequential):
    """[N, channels] -> logits [N, num_classes]."""

    def __init__(self, channels: int, num_classes: int, norm: str = "batch") -> None:
        check_integer("num_classes", num_classes, lowest=1)
        super().__init__(
            Linear(channels, channels), point_norm(norm, channels), nn.ReLU(inplace=True), Linear(channels, num_classes)
        )


class SemanticSegmenter(nn.Module):
    """A backbone and a head on its finest level.

    Args:
        backbone: the keyword arguments of `StratifiedBackbone` after `in_channels`.

    Attributes:
        arguments: the plain keyword arguments that build this model again.
    """

    def __init__(self, in_channels: int, num_classes: int, backbone: Mapping[str, Any]) -> None:
        super().__init__()
        self.arguments = plain({"in_channels": in_channels, "num_classes": num_classes, "backbone": backbone})
        self.backbone: StratifiedBackbone = build(
            StratifiedBackbone, "the backbone", in_channels=in_channels, **self.arguments["backbone"]
        )
        self.head = SemanticHead(self.backbone.channels[0], num_classes, self.backbone.norm)

    @property
    def geometry_builder(self) -> GeometryBuilder:
        """Maps (xyz, offsets) to `batch.geometry`, so that a data loader can do that work."""
        return self.backbone.geometry_builder

    def forward(self, batch: PointBatch) -> Tensor:
        """Logits [N, num_classes], in the order of the batch's rows."""
        output = self.backbone(batch)
        return output.to_input_order(self.head(output.levels[0].features))
