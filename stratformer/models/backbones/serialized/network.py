"""A U-Net on a sparse voxel grid whose blocks attend within patches of space-filling curves."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from stratformer.errors import InputError
from stratformer.layers.convolution import SparseConv
from stratformer.layers.linear import INITIAL_STD
from stratformer.layers.norm import PointBatchNorm
from stratformer.models.backbones.interface import BackboneOutput, LevelFeatures, check_levels, with_geometry
from stratformer.models.backbones.serialized.blocks import Block, ConvStem, PatchTransformer, Projection
from stratformer.models.backbones.serialized.geometry import STEM_SIZE, Grid, GridBuilder, GridLevel
from stratformer.models.backbones.serialized.variants import VARIANTS, VariantName
from stratformer.ops.scenes import reduce_rows
from stratformer.settings import Count, Fraction, Positive, Whole, checked, require
from stratformer.structures.batch import PointBatch
from stratformer.structures.pattern import AttentionPattern

_AXIS_STRETCH, _OVERALL_STRETCH = math.log(1.1), math.log(1.2)  # of Utonia's positions in training


class SerializedBackbone(nn.Module):
    """Features for every point, and for grids that are each twice as coarse as the one before.

    Args:
        variant: the wiring. Concerto's is "sonata".
        channels, depths, heads: each level's width, number of blocks and number of heads, finest first.
        decoder_channels, decoder_depths, decoder_heads: likewise for the way up, without the coarsest level. With no
            decoder, a point's features are those of all its levels side by side.
        patch_size: the voxels that attend to each other.
        attention_levels: for "litept", the levels that attend rather than convolve.
        rope_base: of the rotary frequencies, if not the variant's own.
        rope_voxel: for "utonia", the length that a voxel has for the rotary positions.
        layer_scale: the initial gain on each residual branch. None has no gains.
        norm: in the stem and between levels, if not the variant's own.
        drop_path: the rate of stochastic depth in the encoder's last block and the decoder's first.
        shuffle: in training, take the curves in a random order, and stretch Utonia's positions.
        activation_checkpointing: recompute each block in the backward pass, to save memory.
    """

    wiring_settings = ("variant", "heads", "decoder_heads", "norm", "rope_base", "rope_voxel")
    optional_parts: ClassVar = {"decoder_heads": ("ups", "skips", "decoder")}

    @checked
    def __init__(
        self,
        in_channels: Count,
        voxel_size: Positive,
        channels: list[Count],
        depths: list[Whole],
        heads: list[Count],
        *,
        variant: VariantName = "ptv3",
        decoder_channels: list[Count] | None = None,
        decoder_depths: list[Whole] | None = None,
        decoder_heads: list[Count] | None = None,
        patch_size: Count = 1024,
        attention_levels: list[Whole] | None = None,
        rope_base: Positive | None = None,
        rope_voxel: Positive = 0.01,
        layer_scale: Positive | None = None,
        norm: Literal["batch", "layer"] | None = None,
        drop_path: Annotated[Fraction, Field(lt=1)] = 0.0,
        shuffle: bool = True,
        activation_checkpointing: bool = False,
    ) -> None:
        super().__init__()
        wiring, levels = VARIANTS[variant], range(len(channels))
        widths, counts, up_heads = decoder_channels or [], decoder_depths or [], decoder_heads or []
        check_levels(channels, depths, heads)
        if widths or counts or up_heads:
            check_levels(widths, counts, up_heads, "decoder_")
            require(len(widths) == len(channels) - 1, "decoder_channels needs one entry fewer than channels.")
        require(
            wiring.separate_blocks == (attention_levels is not None) and set(attention_levels or ()) <= set(levels),
            f"attention_levels must list some of the levels {list(levels)} for litept, and be null otherwise.",
        )
        require(rope_base is None or wiring.rotary is not None, f"{variant} has no rotary positions: unset rope_base.")
        self.wiring = wiring = replace(wiring, rotary_base=rope_base or wiring.rotary_base)
        self.rope_scale, self.shuffle, self.recompute = rope_voxel / voxel_size, shuffle, activation_checkpointing
        attends = [attention_levels is None or level in attention_levels for level in levels]
        convolves = [not (wiring.separate_blocks and attends[level]) for level in levels]

        def stage(level: int, width: int, count: int, rates: list[float]) -> nn.ModuleList:
            require(
                not (wiring.rotary and attends[level] and rates and width // count % 6),
                f"Rotary positions need a head size that is a multiple of 6, but level {level} has {width} / {count}.",
            )
            make = partial(PatchTransformer, width, count, wiring, patch_size, layer_scale)
            return nn.ModuleList(
                Block(width, convolves[level], make(rate) if attends[level] else None, wiring) for rate in rates
            )

        is_layer = norm == "layer" if norm else wiring.pretrained_style
        make_norm: Any = nn.LayerNorm if is_layer else partial(PointBatchNorm, eps=1e-3, momentum=0.01)
        self.stem: nn.Module = (
            Projection(in_channels, channels[0], make_norm)
            if wiring.pretrained_style
            else ConvStem(in_channels, channels[0], STEM_SIZE, make_norm)
        )
        self.downs = nn.ModuleList(Projection(fine, coarse, make_norm) for fine, coarse in pairwise(channels))
        self.encoder = nn.ModuleList(map(stage, levels, channels, heads, _rates(depths, drop_path)))
        self.channels = (*widths, channels[-1]) if widths else (sum(channels), *channels[1:])
        self.ups = nn.ModuleList(Projection(self.channels[n + 1], width, make_norm) for n, width in enumerate(widths))
        self.skips = nn.ModuleList(Projection(channels[n], width, make_norm) for n, width in enumerate(widths))
        falling = [rates[::-1] for rates in _rates(counts, drop_path)]
        self.decoder = nn.ModuleList(map(stage, levels, widths, up_heads, falling))
        if wiring.pretrained_style:
            self.apply(_initialise_small)
        used = [depths[level] + sum(counts[level : level + 1]) > 0 for level in levels]
        self.geometry_builder = GridBuilder(
            voxel_size,
            patch_size,
            convolves=tuple(convolves[level] and used[level] for level in levels),
            attends=tuple(attends[level] and used[level] for level in levels),
            stem_convolves=not wiring.pretrained_style,
            curve_margin=wiring.curve_margin,
        )

    def forward(self, batch: PointBatch) -> BackboneOutput:
        grid = with_geometry(batch, self.geometry_builder).geometry
        if not isinstance(grid, Grid) or grid.levels[0].parents.shape[0] != batch.num_points:
            raise InputError("batch.geometry is that of another batch or model; use model.geometry_builder or None")
        levels, dtype = grid.levels, next(self.stem.parameters()).dtype  # autocast must not round the residual streams
        patches = [self._in_turn(level.patches) for level in levels]
        features = reduce_rows(batch.features.to(dtype), levels[0].parents, levels[0].xyz.shape[0], "mean")
        features = self.stem(features, grid.stem_neighbours)
        outputs = []
        for index, level in enumerate(levels):
            features = (self.downs[index - 1](features, level.children) if index else features).to(dtype)
            features = self._run(self.encoder[index], features, features, level, patches[index])
            outputs.append(features)
        for index in reversed(range(len(self.decoder))):
            skip = self.skips[index](outputs[index]).to(dtype)
            coarse = self.ups[index](outputs[index + 1]).to(dtype)
            features = coarse.index_select(0, levels[index + 1].parents).add_(skip)
            convolved = skip if self.wiring.convolves_skip else features
            outputs[index] = self._run(self.decoder[index], features, convolved, levels[index], patches[index])

        ancestors = [levels[0].parents]  # of each of the batch's rows
        for level in levels[1:]:
            ancestors.append(level.parents.index_select(0, ancestors[-1]))
        if len(self.decoder):
            finest = outputs[0].index_select(0, ancestors[0])
        else:
            finest = torch.cat(
                [output.index_select(0, rows) for output, rows in zip(outputs, ancestors, strict=True)], 1
            )
        coarser = (
            LevelFeatures(outputs[index], level.xyz, level.offsets, level.children if index > 1 else ancestors[1])
            for index, level in enumerate(levels)
            if index
        )
        return BackboneOutput([LevelFeatures(finest, batch.xyz, grid.offsets), *coarser])

    def semantic_head(self, num_classes: int) -> nn.Module:
        return nn.Linear(self.channels[0], num_classes)

    def block_modules(self) -> Iterator[nn.Module]:
        return iter((self.encoder, self.decoder))

    def no_weight_decay(self) -> list[str]:
        return [name for name, _ in self.named_parameters() if name.endswith(".table")]

    def _run(
        self, blocks: Any, features: Tensor, convolved: Tensor, level: GridLevel, patches: tuple[AttentionPattern, ...]
    ) -> Tensor:
        for index, block in enumerate(blocks):
            pattern = patches[index % len(patches)] if patches else None
            inputs = features, convolved, level, pattern, self._positions(level)
            if self.recompute and torch.is_grad_enabled():
                features, convolved = checkpoint(block, *inputs, use_reentrant=False)
            else:
                features, convolved = block(*inputs)
        return features

    def _in_turn(self, patches: tuple[AttentionPattern, ...]) -> tuple[AttentionPattern, ...]:
        """The curves as a level's blocks take them. They are shuffled on the device, so that no value is read."""
        if not (self.training and self.shuffle and patches):
            return patches
        turns = torch.rand(len(patches), device=patches[0].device).argsort()
        queries, keys = (
            torch.stack([getattr(pattern, side) for pattern in patches]).index_select(0, turns).unbind()
            for side in ("query_index", "key_index")
        )
        return tuple(replace(patches[0], query_index=q, key_index=k) for q, k in zip(queries, keys, strict=True))

    def _positions(self, level: GridLevel) -> Tensor:
        if self.wiring.rotary != "points":
            return level.cells
        positions = level.xyz * self.rope_scale
        if self.training and self.shuffle:
            draws = 2 * torch.rand(4, device=positions.device) - 1
            positions = positions * (_AXIS_STRETCH * draws[:3] + _OVERALL_STRETCH * draws[3]).exp()
        return positions


def _rates(depths: list[int], highest: float) -> list[list[float]]:
    """For the blocks of each level, rates that rise evenly from 0."""
    step = highest / max(sum(depths) - 1, 1)
    return [[step * (sum(depths[:level]) + index) for index in range(count)] for level, count in enumerate(depths)]


def _initialise_small(module: nn.Module) -> None:
    if isinstance(module, nn.Linear | SparseConv):
        nn.init.normal_(module.weight, std=INITIAL_STD)
        if module.bias is not None:
            nn.init.zeros_(module.bias)
