"""A class for every point, and a mask for every object."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn

from stratformer._settings import require
from stratformer.geometry.builder import GeometryBuilder
from stratformer.models.backbones.stratified.network import StratifiedBackbone
from stratformer.models.heads.decoder.decoder import QueryDecoder
from stratformer.models.heads.decoder.output import PanopticOutput
from stratformer.models.heads.decoder.settings import DecoderSettings
from stratformer.models.plugins import build, plain
from stratformer.models.semantic import SemanticHead
from stratformer.structures.batch import PointBatch


class PanopticSegmenter(nn.Module):
    """A backbone with a semantic head and a query decoder: one model for semantic, instance and panoptic results.

    Args:
        thing_classes: the indices of the classes that have instances.
        backbone: the keyword arguments of `StratifiedBackbone` after `in_channels`.
        decoder: those of `DecoderSettings` that differ from its defaults.

    Attributes:
        arguments: the plain keyword arguments that build this model again.
    """

    is_thing: Tensor

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        thing_classes: Sequence[int],
        backbone: Mapping[str, Any],
        decoder: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        settings: DecoderSettings = build(DecoderSettings, "the decoder", **plain(decoder or {}))
        sizes = {"in_channels": in_channels, "num_classes": num_classes, "thing_classes": thing_classes}
        self.arguments = plain({**sizes, "backbone": backbone, "decoder": asdict(settings)})
        self.backbone: StratifiedBackbone = build(
            StratifiedBackbone, "the backbone", in_channels=in_channels, **self.arguments["backbone"]
        )
        self.head = SemanticHead(self.backbone.channels[0], num_classes, self.backbone.norm)
        self.thing_classes = things = tuple(self.arguments["thing_classes"])
        require(len(things) > 0, "A panoptic model needs a class with instances. Add `thing: true` in data.classes.")
        require(
            len(set(things) & set(range(num_classes))) == len(things),
            f"thing_classes must be distinct class indices below {num_classes}, got {list(things)}.",
        )
        self.register_buffer("is_thing", torch.tensor([c in things for c in range(num_classes)]), persistent=False)
        self.decoder = QueryDecoder(self.backbone.channels, len(things), self.backbone.voxel_size, settings)

    @property
    def geometry_builder(self) -> GeometryBuilder:
        """Maps (xyz, offsets) to `batch.geometry`, so that a data loader can do that work."""
        return self.backbone.geometry_builder

    @property
    def num_queries(self) -> int:
        """Queries per scene. It can be set on a trained model, unless the queries are learned."""
        return self.decoder.settings.num_queries

    @num_queries.setter
    def num_queries(self, count: int) -> None:
        settings = self.decoder.settings
        require(
            settings.queries != "learned" or count == settings.num_queries,
            f"This model has learned its {settings.num_queries} queries, so their number cannot change.",
        )
        self.decoder.settings = replace(settings, num_queries=count)
        self.arguments["decoder"]["num_queries"] = count

    def forward(self, batch: PointBatch) -> PanopticOutput:
        require(batch.num_points > 0, "A panoptic model needs a batch with at least one point.")
        pyramid = self.backbone(batch)
        features = pyramid.to_input_order(pyramid.levels[0].features)
        logits = self.head(features)
        thing_probability = (logits.detach().float().softmax(1) * self.is_thing).sum(1)
        # The geometry's copy of the offsets is int64, and torch.compile does not tie its length to other sizes.
        batch = replace(batch, offsets=pyramid.levels[0].offsets)
        decoded = self.decoder(batch, features, pyramid, thing_probability)
        return PanopticOutput(
            logits,
            decoded.predictions,
            decoded.used,
            decoded.seeds,
            decoded.centres,
            decoded.segments,
            batch.xyz,
            batch.offsets,
            self.thing_classes,
            self.backbone.voxel_size,
        )
