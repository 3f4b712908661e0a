"""Queries that attend to a backbone's levels, coarse to fine, and each predict one object."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stratformer.errors import InputError
from stratformer.models.backbones.interface import BackboneOutput
from stratformer.models.heads.decoder.layers import DecoderLayer, FourierPositions, Queries, mlp
from stratformer.models.heads.decoder.masks import (
    VOTE_VOXELS,
    MaskField,
    QueryHeads,
    full_precision,
    number_segments,
    share_in_segments,
)
from stratformer.models.heads.decoder.output import QueryPrediction
from stratformer.models.heads.decoder.queries import LearnedQueries, SeededQueries, likely_things
from stratformer.models.heads.decoder.settings import DecoderSettings
from stratformer.models.heads.decoder.visibility import keys_in_masks, used_peers
from stratformer.ops.scenes import scene_of_rows
from stratformer.ops.spatial.seeds import farthest_seeds
from stratformer.settings import require
from stratformer.structures.batch import PointBatch


class Decoded(NamedTuple):
    """The decoder's part of a `PanopticOutput`."""

    predictions: list[QueryPrediction]
    used: Tensor
    seeds: Tensor | None
    centres: Tensor | None
    segments: Tensor | None


class _Keys(NamedTuple):
    """An attended level."""

    features: Tensor
    encoded_xyz: Tensor
    field: MaskField


class QueryDecoder(nn.Module):
    """Mask3D's decoder without padding, with optional centre votes and IoU scores.

    Args:
        channels: the widths of the backbone's levels, finest first. Level 0 makes the masks; the others are attended.
        num_things: the number of object classes.
        voxel_size: of level 0.
        settings: the options.
    """

    def __init__(self, channels: Sequence[int], num_things: int, voxel_size: float, settings: DecoderSettings) -> None:
        super().__init__()
        attended, width = list(channels[:0:-1]), settings.width
        require(
            settings.max_keys is None or len(settings.max_keys) == len(attended),
            f"max_keys is {settings.max_keys}, but needs one count for each of the {len(attended)} attended levels.",
        )
        self.settings = settings
        self.vote_unit = VOTE_VOXELS * voxel_size
        position_unit = None if settings.position_voxels is None else settings.position_voxels * voxel_size
        self.positions = FourierPositions(width, settings.fourier_scale, position_unit)
        self.queries = (
            LearnedQueries(settings.num_queries, width)
            if settings.queries == "learned"
            else SeededQueries(channels[0], width, settings.seed_features)
        )
        self.mask_features = nn.Linear(channels[0], width)
        self.votes = mlp(channels[0], width, 3) if settings.centre_votes else None
        self.heads = QueryHeads(width, num_things, settings.centre_votes, settings.iou_scores)
        self.level_table = nn.Parameter(torch.randn(len(attended), width)) if settings.level_embedding else None
        self.layers = nn.ModuleList(
            DecoderLayer(level, width, settings.heads, settings.feedforward, settings.dropout, settings.pre_norm)
            for level in attended * (1 if settings.shared_rounds else settings.rounds)
        )

    def forward(self, batch: PointBatch, features: Tensor, pyramid: BackboneOutput, is_thing: Tensor) -> Decoded:
        """`features` [N, C] is level 0 of `pyramid` and `is_thing` [N] a probability, both in the batch's order."""
        offsets = batch.offsets
        scene = scene_of_rows(offsets, batch.num_points)
        queries, used, seeds = self._start(batch, features, scene, is_thing)
        segments = self._segments(batch, scene)

        mask_features = full_precision(self.mask_features(features))
        if segments is not None:
            mask_features = share_in_segments(mask_features, segments, str(self.settings.superpoints))
        centres = votes = anchors = None
        if self.votes is not None and seeds is not None:
            centres = batch.xyz + self.vote_unit * full_precision(self.votes(features))
            votes = (centres if segments is None else share_in_segments(centres, segments, "mean")) / self.vote_unit
            anchors = votes.index_select(0, seeds.clamp_min(0).flatten()).unflatten(0, seeds.shape)
        field = MaskField(mask_features, votes, offsets, scene)
        predictions = self._refine(queries, anchors, used, field, self._keys(pyramid, field))
        return Decoded(predictions, used, seeds, centres, segments)

    def no_weight_decay(self) -> list[str]:
        return [name for name, _ in self.named_parameters() if name.endswith("_table")]

    def _start(
        self, batch: PointBatch, features: Tensor, scene: Tensor, is_thing: Tensor
    ) -> tuple[Queries, Tensor, Tensor | None]:
        """The queries, which of them are used, and their seeds."""
        if isinstance(self.queries, LearnedQueries):
            used = (batch.offsets.diff() > 0)[:, None].repeat(1, self.queries.content_table.shape[0])
            return self.queries(batch.num_scenes), used, None
        if self.settings.queries == "things":
            eligible = likely_things(is_thing, scene, batch.num_scenes)
        else:
            eligible = torch.ones_like(scene, dtype=torch.bool)
        seeds = farthest_seeds(batch.xyz.detach(), batch.offsets, eligible, self.settings.num_queries)
        rows = seeds.clamp_min(0).flatten()
        encoded_xyz = self.positions(batch.xyz, scene, batch.num_scenes, rows)
        return self.queries(features.index_select(0, rows), encoded_xyz), seeds >= 0, seeds

    def _segments(self, batch: PointBatch, scene: Tensor) -> Tensor | None:
        if self.settings.superpoints is None:
            return None
        if batch.superpoints is None:
            raise InputError("This model pools over superpoints, but the batch has none. Set data.superpoint_field.")
        return number_segments(batch.superpoints, scene)

    def _keys(self, pyramid: BackboneOutput, field: MaskField) -> list[_Keys]:
        """The attended levels, coarsest first."""
        keys: list[_Keys] = []
        for level in pyramid.levels[1:]:
            down, offsets, order = level.down, level.offsets.long(), pyramid.order
            if down is None:
                raise InputError("The query decoder needs `down` in each LevelFeatures but the finest.")
            if not keys and order is not None:  # the finest field is in the batch's order, not the backbone's
                down = torch.where(down >= 0, order[down], -1) if down.ndim > 1 else pyramid.to_input_order(down)
            field = field.pooled(down, offsets, scene_of_rows(offsets, level.xyz.shape[0]))
            encoded_xyz = self.positions(level.xyz, field.scene, level.offsets.shape[0] - 1)
            keys.insert(0, _Keys(level.features, encoded_xyz, field))
        return keys

    def _refine(
        self, queries: Queries, anchors: Tensor | None, used: Tensor, field: MaskField, keys: list[_Keys]
    ) -> list[QueryPrediction]:
        """Run all steps. `anchors` [B, Q, 3] are the points in vote space around which the masks lie."""
        content, peers, predictions = queries.content, used_peers(used), []
        caps = self.settings.max_keys if self.training else None
        for step in range(self.settings.rounds * len(keys)):
            level, layer = step % len(keys), self.layers[step % len(self.layers)]
            features, encoded_xyz, pooled = keys[level]
            classes, shape, iou = self.heads(content.unflatten(0, used.shape))
            cap = None if caps is None else caps[level]
            seen = keys_in_masks(pooled.logits(shape, anchors).detach(), pooled, used, cap)
            if self.training or anchors is not None:
                logits = field.logits(shape, anchors)
                predictions += [QueryPrediction(classes, logits, iou)] if self.training else []
                anchors = None if anchors is None else field.recentre(anchors, logits)
            embedding = None if self.level_table is None else self.level_table[level]
            content = layer(Queries(content, queries.position), features, encoded_xyz, embedding, seen, peers)
        classes, shape, iou = self.heads(content.unflatten(0, used.shape))
        return [*predictions, QueryPrediction(classes, field.logits(shape, anchors), iou)]
