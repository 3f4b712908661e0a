"""A class for every point, and a mask for every object."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from stratformer.models.backbones.interface import BackboneOutput
from stratformer.models.heads.decoder.decoder import Decoded, QueryDecoder
from stratformer.models.heads.decoder.output import PanopticOutput
from stratformer.models.heads.decoder.settings import DecoderSettings
from stratformer.models.semantic import SemanticSegmenter
from stratformer.settings import require
from stratformer.slots import plain
from stratformer.structures.batch import PointBatch


class PanopticSegmenter(SemanticSegmenter):
    """Adds a query decoder: one model for semantic, instance and panoptic results, as a `PanopticOutput`.

    Args:
        thing_classes: the indices of the classes that have instances.
        decoder: those of `DecoderSettings` that differ from its defaults.
        voxel_size: the spacing of the input points, unless the backbone has a setting of that name.
    """

    is_thing: Tensor

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        thing_classes: Sequence[int],
        backbone: Mapping[str, Any],
        decoder: Mapping[str, Any] | None = None,
        voxel_size: float | None = None,
    ) -> None:
        settings = DecoderSettings(**plain(decoder or {}))
        super().__init__(in_channels, num_classes, backbone)
        self.voxel_size = backbone.get("voxel_size") or voxel_size or 0.0
        self.thing_classes = things = tuple(plain(thing_classes))
        self.arguments |= {"thing_classes": list(things), "decoder": asdict(settings), "voxel_size": self.voxel_size}
        require(self.voxel_size > 0, "A panoptic model needs a voxel_size, as its argument or as its backbone's.")
        require(len(things) > 0, "A panoptic model needs a class with instances. Add `thing: true` in data.classes.")
        require(
            len(set(things) & set(range(num_classes))) == len(things),
            f"thing_classes must be distinct class indices below {num_classes}, got {list(things)}.",
        )
        require(
            len(self.backbone.channels) > 1,
            f"The query decoder needs a backbone with at least two levels, but {type(self.backbone).__name__} has "
            "one. Add a level, or use model=semantic.",
        )
        is_thing = torch.tensor([float(c in things) for c in range(num_classes)])  # weight averaging subtracts buffers
        self.register_buffer("is_thing", is_thing, persistent=False)
        self.decoder = QueryDecoder(self.backbone.channels, len(things), self.voxel_size, settings)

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

    def _predict(self, batch: PointBatch, pyramid: BackboneOutput) -> PanopticOutput:
        require(batch.num_points > 0, "A panoptic model needs a batch with at least one point.")
        features = pyramid.to_input_order(pyramid.levels[0].features)
        logits = self.head(features)
        thing_probability = (logits.detach().float().softmax(1) * self.is_thing).sum(1)
        # torch.compile does not tie the length of the geometry's copy of the offsets to other sizes.
        batch = replace(batch, offsets=pyramid.levels[0].offsets.long())
        decoded: Decoded = self.decoder(batch, features, pyramid, thing_probability)
        return PanopticOutput(logits, *decoded, batch.xyz, batch.offsets, self.thing_classes, self.voxel_size)
