"""Weights of the Stratified Transformer authors' code, under our names."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from stratformer.models.backbones.weights import ForeignWeights
from stratformer.models.semantic import SemanticSegmenter
from stratformer.settings import require

# Parts of our names, and what the original calls them. Levels are renumbered separately.
_SPELLINGS = (
    ("backbone.", ""),
    ("stem.conv.", "stem_layer.0.kpconv."),
    ("stem.norm.", "stem_layer.0.bn.batch_norm."),
    ("stem.residual.conv.", "stem_layer.1.kpconv."),
    ("stem.residual.reduce.0.", "stem_layer.1.unary_1.0."),
    ("stem.residual.reduce.1.", "stem_layer.1.unary_1.1.batch_norm."),
    ("stem.residual.expand.0.", "stem_layer.1.unary_2.0."),
    ("stem.residual.expand.1.", "stem_layer.1.unary_2.1.batch_norm."),
    ("kernel_points", "K_points"),
    ("qkv.norm.", "norm1."),
    ("qkv.linear.", "attn.qkv."),
    ("attention.", "attn.relative_pos_"),
    ("projection.", "attn.proj."),
    ("mlp.norm.", "norm2."),
    ("mlp.expand.", "mlp.fc1."),
    ("mlp.reduce.", "mlp.fc2."),
    ("fine.", ""),
    ("skip.norm.", "linear1.0."),
    ("skip.linear.", "linear1.1."),
    ("coarse.norm.", "linear2.0."),
    ("coarse.linear.", "linear2.1."),
    ("head.", "classifier."),
)
_UNUSED = r"^stem_layer\.1\.bn\."


def from_original_weights(
    state_dict: Mapping[str, Any],
    *,
    voxel_size: float,
    window_voxels: float,
    position_step: float,
    sparse_key_scale: int,
) -> SemanticSegmenter:
    """A model in evaluation mode that computes what the original computes with these weights.

    Depths, widths and heads are read off the tensors. The other settings are not stored with them:

    Args:
        state_dict: with or without the prefix `module.`.
        voxel_size: in metres; 0.04 for S3DIS and 0.02 for ScanNet.
        window_voxels: the side of a window at level 0, in voxels; 4 and 5.
        position_step: the width of a position bin at level 0, in metres; 0.01 and 0.005.
        sparse_key_scale: 8 and 4, or 0 for the plain-window (Swin) variant.

    Raises:
        InputError: naming the tensor that is missing, left over or of another shape.
    """
    weights = ForeignWeights(state_dict)
    weights.tensors = {re.sub("^item_", "stem_", name): tensor for name, tensor in weights.tensors.items()}
    _, in_channels, _ = weights.shape("stem_layer.0.kpconv.weight", ndim=3)
    settings = {
        "voxel_size": voxel_size,
        "window_voxels": window_voxels,
        "position_step": position_step,
        "sparse_key_scale": sparse_key_scale,
    }
    require(position_step is not None, "position_step must be the width of a bin in metres, such as 0.01.")
    with torch.device("meta"):  # Wrong settings could ask for enormous tables.
        model = SemanticSegmenter(in_channels, weights.shape("classifier.3.weight")[0], settings | _levels(weights))
    given = ", ".join(f"{name}={value}" for name, value in settings.items())
    return weights.fill(model, partial(original_name, model=model), _UNUSED, given)


def convert(state_dict: Mapping[str, Any], backbone: Mapping[str, Any]) -> SemanticSegmenter:
    """`from_original_weights` with the windows of a backbone's description."""
    settings = {key: backbone[key] for key in ("voxel_size", "window_voxels", "sparse_key_scale")}
    step = (
        backbone.get("position_step")
        or backbone["voxel_size"] * backbone["window_voxels"] / backbone["bins_per_window"]
    )
    return from_original_weights(state_dict, position_step=step, **settings)


def original_name(name: str, model: SemanticSegmenter) -> str:
    """What the original calls an entry of the model's state dict."""
    for ours, theirs in _SPELLINGS:
        name = name.replace(ours, theirs)
    numbered = re.fullmatch(r"(stages|downs|ups)\.(\d+)\.(.*)", name)
    if numbered is None:
        return name
    part, level, rest = numbered[1], int(numbered[2]), numbered[3]
    if part == "ups":
        return f"upsamples.{len(model.backbone.ups) - 1 - level}.{rest}"
    layer = level if model.backbone.stem.residual is None else level - 1
    if part == "stages":
        return f"layers.{layer}.{rest}"
    return f"layers.{layer}.downsample.{rest}" if layer >= 0 else f"downsample.{rest}"


def _levels(weights: ForeignWeights) -> dict[str, Any]:
    """The arguments of the backbone that the shapes reveal."""
    level0_attention = not weights.has(r"^(stem_layer\.1|downsample)\.")
    levels = [] if level0_attention else [(weights.shape("stem_layer.0.kpconv.weight", ndim=3)[2], 0, 1)]
    for layer in range(max(weights.count(r"layers\.(\d+)\."), 1)):
        _, heads, head_size, _ = weights.shape(f"layers.{layer}.blocks.0.attn.relative_pos_query_table", ndim=4)
        levels.append((heads * head_size, weights.count(rf"layers\.{layer}\.blocks\.(\d+)\."), heads))
    channels, depths, all_heads = map(list, zip(*levels, strict=True))
    return {"channels": channels, "depths": depths, "heads": all_heads, "level0_attention": level0_attention}
