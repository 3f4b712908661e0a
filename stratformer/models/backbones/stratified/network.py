"""The Stratified Transformer (Lai et al., 2022): a U-Net whose levels are blocks of windowed attention."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from stratformer.errors import InputError
from stratformer.geometry.builder import GeometryBuilder
from stratformer.layers.block import WindowBlock
from stratformer.layers.stem import Stem
from stratformer.layers.transitions import Down, Up
from stratformer.layers.window_attention import WindowAttention
from stratformer.models.backbones.stratified.layout import WindowLayout, check_integer, check_levels
from stratformer.models.plugins import factory, plain
from stratformer.structures.batch import PointBatch
from stratformer.structures.hierarchy import Hierarchy, Level


@dataclass
class LevelFeatures:
    """One level after the up path: `features` [n, channels], and `xyz`, `offsets` and `down` as in `Level`."""

    features: Tensor
    xyz: Tensor
    offsets: Tensor
    down: Tensor | None


@dataclass
class BackboneOutput:
    """The levels, finest first, with rows in the model's own order; `order` and `inverse` are as in `Hierarchy`."""

    levels: list[LevelFeatures]
    order: Tensor
    inverse: Tensor

    def to_input_order(self, values: Tensor) -> Tensor:
        """Rearrange [N, ...] values of level 0 to match the rows of the batch."""
        return values.index_select(0, self.inverse)


class Stage(nn.Module):
    """The blocks of one level, which take its windows in turn."""

    def __init__(self, blocks: Iterable[nn.Module], recompute: bool) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.recompute = recompute

    def forward(self, features: Tensor, level: Level) -> Tensor:
        for index, block in enumerate(self.blocks):
            windows = level.windows[index % len(level.windows)]
            if self.recompute and torch.is_grad_enabled():
                features = checkpoint(block, features, windows, use_reentrant=False)
            else:
                features = block(features, windows)
        return features


class StratifiedBackbone(nn.Module):
    """Features for every point and for coarser levels, each a quarter as dense as the one before.

    Args:
        in_channels: the width of the batch's features.
        voxel_size: the spacing of the input points. It scales the stem and the windows.
        channels: each level's width, finest first.
        depths: each level's number of blocks.
        heads: each level's number of heads.
        window_voxels: the side of a window at level 0, in voxels. It doubles with each level.
        bins_per_window: the resolution of the position tables.
        position_step: the width of a bin in metres, in place of `bins_per_window`, for the original's weights.
        sparse_key_scale: one point in this many is also a key in a window twice as large. 0 gives plain windows (Swin).
        level0_attention: if false, a second convolution replaces the blocks of level 0.
        norm: "batch" or "layer", in the stem and the semantic head. "layer" suits batches of one or two crops.
        point_mlp: the width of an MLP that adds each point's own features, which the convolution blurs, to the stem.
        drop_path: the rate of stochastic depth in the last block. It rises linearly from 0 over all of `depths`.
        activation_checkpointing: recompute each block in the backward pass, to save memory.
        pattern: `{"_target_": "module.Class", **options}`, called with a `LevelPoints` to give a list of `Windows`.
        attention: likewise, in place of `WindowAttention` and with its arguments.
        block: likewise, in place of `WindowBlock` and with its arguments.
    """

    def __init__(
        self,
        in_channels: int,
        voxel_size: float,
        channels: Sequence[int],
        depths: Sequence[int],
        heads: Sequence[int],
        *,
        window_voxels: float = 4,
        bins_per_window: int = 16,
        position_step: float | None = None,
        sparse_key_scale: int = 8,
        level0_attention: bool = True,
        norm: str = "batch",
        point_mlp: int = 0,
        drop_path: float = 0.0,
        activation_checkpointing: bool = False,
        pattern: Mapping[str, Any] | None = None,
        attention: Mapping[str, Any] | None = None,
        block: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        check_integer("in_channels", in_channels, lowest=1)
        check_integer("point_mlp", point_mlp, lowest=0)
        channels, depths, heads = check_levels(plain(channels), plain(depths), plain(heads))
        if not isinstance(drop_path, int | float) or not 0 <= drop_path < 1:
            raise InputError(f"drop_path must be at least 0 and below 1, got {drop_path!r}")
        layout = WindowLayout(voxel_size, window_voxels, bins_per_window, position_step, sparse_key_scale)
        if pattern is not None:  # Its positions are coordinates, so Swin's tables of whole steps do not apply.
            layout = replace(layout, sparse_key_scale=1)
        make_attention = WindowAttention if attention is None else factory(attention, "attention")
        make_block = WindowBlock if block is None else factory(block, "block")

        def block_at(level: int, index: int) -> nn.Module:
            size: dict[str, Any] = {"channels": channels[level], "heads": heads[level]}
            rate = drop_path * (sum(depths[:level]) + index) / max(sum(depths) - 1, 1)
            return make_block(**size, attention=make_attention(**size, bins=layout.bins(level)), drop_path=rate)

        blocks = (depths[0] if level0_attention else 0, *depths[1:])
        self.in_channels, self.voxel_size, self.channels = in_channels, voxel_size, tuple(channels)
        self.geometry_builder = GeometryBuilder(
            voxel_size, window_voxels, blocks, layout.pattern() if pattern is None else factory(pattern, "pattern")()
        )
        self.norm = norm
        self.stem = Stem(in_channels, channels[0], voxel_size, not level0_attention, norm, point_mlp)
        self.stages = nn.ModuleList(
            Stage((block_at(level, index) for index in range(count)), activation_checkpointing)
            for level, count in enumerate(blocks)
        )
        self.downs = nn.ModuleList(Down(fine, coarse) for fine, coarse in pairwise(channels))
        self.ups = nn.ModuleList(Up(coarse, fine) for fine, coarse in pairwise(channels))

    def forward(self, batch: PointBatch) -> BackboneOutput:
        geometry = self._geometry(batch)
        levels = geometry.levels
        dtype = self.stem.conv.weight.dtype  # Also that of the residual streams, which autocast should not round.
        features = batch.features.index_select(0, geometry.order).to(dtype)
        features = self.stem(features, levels[0].xyz, geometry.stem_neighbours)
        outputs = []
        for index, (stage, level) in enumerate(zip(self.stages, levels, strict=True)):
            if index > 0:
                features = self.downs[index - 1](features, level)
            features = stage(features.to(dtype), level)
            outputs.append(features)
        for index in reversed(range(len(levels) - 1)):
            outputs[index] = self.ups[index](outputs[index + 1], outputs[index], levels[index])
        results = [
            LevelFeatures(output, level.xyz, level.offsets, level.down)
            for output, level in zip(outputs, levels, strict=True)
        ]
        return BackboneOutput(results, geometry.order, geometry.inverse)

    def _geometry(self, batch: PointBatch) -> Hierarchy:
        if batch.features.shape[1] != self.in_channels:
            raise InputError(f"the model takes {self.in_channels} features per point, got {batch.features.shape[1]}")
        if batch.geometry is None:
            return _build_geometry(self.geometry_builder, batch)
        geometry, blocks = batch.geometry, self.geometry_builder.blocks
        attended = [len(level.windows) > 0 for level in geometry.levels]
        if geometry.order.shape[0] != batch.features.shape[0] or attended != [count > 0 for count in blocks]:
            raise InputError("batch.geometry is that of another batch or model; use model.geometry_builder or None")
        return geometry


@torch.compiler.disable
def _build_geometry(builder: GeometryBuilder, batch: PointBatch) -> Hierarchy:
    return builder(batch.xyz, batch.offsets)
