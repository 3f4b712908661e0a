"""The Stratified Transformer (Lai et al., 2022): a U-Net whose levels are blocks of windowed attention."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from stratformer.errors import InputError
from stratformer.layers.stem import KernelPointConv, Stem
from stratformer.layers.transitions import Down, Up
from stratformer.models.backbones.interface import BackboneOutput, LevelFeatures, check_levels, with_geometry
from stratformer.models.backbones.stratified.geometry import GeometryBuilder, Hierarchy
from stratformer.models.backbones.stratified.layout import WindowLayout
from stratformer.models.heads.semantic import SemanticHead
from stratformer.settings import Count, Fraction, Positive, Whole, checked
from stratformer.slots import Slot
from stratformer.structures.batch import PointBatch
from stratformer.structures.hierarchy import Level

_PATTERNS = Slot("pattern")
_ATTENTIONS = Slot("attention", {"window": "stratformer.layers:WindowAttention"}, "window")
_BLOCKS = Slot("block", {"window": "stratformer.layers:WindowBlock"}, "window")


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

    @checked
    def __init__(
        self,
        in_channels: Count,
        voxel_size: Positive,
        channels: list[Count],
        depths: list[Whole],
        heads: list[Count],
        *,
        window_voxels: Positive = 4,
        bins_per_window: Count = 16,
        position_step: Positive | None = None,
        sparse_key_scale: Whole = 8,
        level0_attention: bool = True,
        norm: Literal["batch", "layer"] = "batch",
        point_mlp: Whole = 0,
        drop_path: Annotated[Fraction, Field(lt=1)] = 0.0,
        activation_checkpointing: bool = False,
        pattern: Mapping[str, Any] | None = None,
        attention: Mapping[str, Any] | None = None,
        block: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        check_levels(channels, depths, heads)
        if pattern is not None:  # Its positions are coordinates, so Swin's tables of whole steps do not apply.
            sparse_key_scale = 1
        layout = WindowLayout(voxel_size, window_voxels, bins_per_window, position_step, sparse_key_scale)

        def block_at(level: int, index: int) -> Any:
            size = {"channels": channels[level], "heads": heads[level]}
            rate = drop_path * (sum(depths[:level]) + index) / max(sum(depths) - 1, 1)
            mixer = _ATTENTIONS.build(attention or {}, **size, bins=layout.bins(level))
            return _BLOCKS.build(block or {}, **size, attention=mixer, drop_path=rate)

        blocks = (depths[0] if level0_attention else 0, *depths[1:])
        self.voxel_size, self.channels, self.norm = voxel_size, tuple(channels), norm
        self.geometry_builder = GeometryBuilder(
            voxel_size, window_voxels, blocks, layout.pattern() if pattern is None else _PATTERNS.build(pattern)
        )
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

    def semantic_head(self, num_classes: int) -> nn.Module:
        return SemanticHead(self.channels[0], num_classes, self.norm)

    def block_modules(self) -> Iterator[nn.Module]:
        return self.stages.children()

    def no_weight_decay(self) -> list[str]:
        return [name for name, _ in self.named_parameters() if name.endswith("_table")]

    def rescale(self, factor: float) -> None:
        """Kernel points are lengths. All else is relative to the voxel."""
        for module in self.stem.modules():
            if isinstance(module, KernelPointConv):
                module.kernel_points *= factor

    def _geometry(self, batch: PointBatch) -> Hierarchy:
        geometry = with_geometry(batch, self.geometry_builder).geometry
        if (
            not isinstance(geometry, Hierarchy)
            or geometry.order.shape[0] != batch.features.shape[0]
            or [len(level.windows) > 0 for level in geometry.levels] != [n > 0 for n in self.geometry_builder.blocks]
        ):
            raise InputError("batch.geometry is that of another batch or model; use model.geometry_builder or None")
        return geometry
