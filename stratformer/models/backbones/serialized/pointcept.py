"""Weights of the authors' code (Pointcept and its offshoots), under our names."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from stratformer.models.backbones.serialized.variants import VARIANTS
from stratformer.models.backbones.weights import ForeignWeights
from stratformer.models.semantic import SemanticSegmenter
from stratformer.settings import require

# Patterns in our names, and what the authors call them.
_SPELLINGS = (
    (r"^head\.", "seg_head."),
    (r"^backbone\.stem\.", "embedding.stem."),
    (r"^backbone\.(enc|dec)oder\.(\d+)\.(\d+)\.norm\.", r"\1.\1\2.block\3.norm0.0."),
    (r"^backbone\.(enc|dec)oder\.(\d+)\.(\d+)\.", r"\1.\1\2.block\3."),
    (r"^backbone\.ups\.(\d+)\.linear", r"dec.dec\1.up.proj.0"),
    (r"^backbone\.ups\.(\d+)\.norm", r"dec.dec\1.up.proj.1"),
    (r"^backbone\.skips\.(\d+)\.linear", r"dec.dec\1.up.proj_skip.0"),
    (r"^backbone\.skips\.(\d+)\.norm", r"dec.dec\1.up.proj_skip.1"),
    ("local.conv", "cpe.0"),
    ("local.linear", "cpe.1"),
    ("local.norm", "cpe.2"),
    ("transformer.attention_norm", "norm1.0"),
    ("transformer.qkv", "attn.qkv"),
    ("transformer.table", "attn.rpe.rpe_table"),
    ("transformer.projection", "attn.proj"),
    ("transformer.attention_gain", "ls1.0.gamma"),
    ("transformer.mlp_norm", "norm2.0"),
    ("transformer.expand", "mlp.0.fc1"),
    ("transformer.reduce", "mlp.0.fc2"),
    ("transformer.mlp_gain", "ls2.0.gamma"),
)
_UNUSED = r"embedding\.mask_token|rope\.inv_freq"


def from_pointcept_weights(
    state_dict: Mapping[str, Any],
    *,
    variant: str,
    voxel_size: float,
    patch_size: int = 1024,
    heads: Sequence[int] | None = None,
    decoder_heads: Sequence[int] | None = None,
    rope_base: float | None = None,
    rope_voxel: float | None = None,
) -> SemanticSegmenter:
    """A model in evaluation mode that computes what the authors' code computes with these weights.

    Depths and widths are read off the tensors. An encoder without `seg_head` gets a head of one class. In training
    mode the model drops no paths and shuffles no curves.

    Args:
        state_dict: with or without the prefixes `module.` and `backbone.`.
        variant: "ptv3", "ptv3_2023", "ptv3_rpe", "sonata" (also for Concerto), "utonia" or "litept".
        heads, decoder_heads: per level, finest first. By default heads have the published size, 16 or 18.
        rope_voxel: the voxel size in the authors' frame, if they scaled the coordinates.

    Raises:
        InputError: naming the tensor that is missing, left over or of another shape.
    """
    require(variant in VARIANTS, f"variant must be one of {', '.join(VARIANTS)}, got {variant!r}")
    wiring, weights = VARIANTS[variant], ForeignWeights(state_dict)
    weights.tensors = {name.removeprefix("backbone."): tensor for name, tensor in weights.tensors.items()}
    stem = ("linear.weight", 2) if wiring.pretrained_style else ("conv.weight", 5)
    width, *_, in_channels = weights.shape(f"embedding.stem.{stem[0]}", stem[1])
    levels = range(max(weights.count(r"enc\.enc(\d+)\."), 1))
    up_levels = levels[:-1] if weights.has(r"^dec\.") else ()
    channels = [width, *(weights.shape(f"enc.enc{level}.down.proj.weight")[0] for level in levels[1:])]
    widths = [weights.shape(f"dec.dec{level}.up.proj.0.weight")[0] for level in up_levels]
    up_depths = [weights.count(rf"dec\.dec{level}\.block(\d+)\.") for level in up_levels]
    attending = [level for level in levels if weights.has(rf"^(enc\.enc|dec\.dec){level}\..*attn\.")]
    head_size = 18 if wiring.rotary else 16
    published = [size // head_size if size % head_size == 0 else 1 for size in (*channels, *widths)]
    backbone = {
        "kind": "serialized",
        "variant": variant,
        "voxel_size": voxel_size,
        "channels": channels,
        "depths": [weights.count(rf"enc\.enc{level}\.block(\d+)\.") for level in levels],
        "heads": heads or published[: len(channels)],
        "decoder_channels": widths or None,
        "decoder_depths": up_depths or None,
        "decoder_heads": (decoder_heads or published[len(channels) :]) if widths else None,
        "patch_size": patch_size,
        "attention_levels": attending if wiring.separate_blocks else None,
        "rope_base": None if rope_base == wiring.rotary_base else rope_base,
        **({"rope_voxel": rope_voxel or voxel_size} if wiring.rotary == "points" else {}),
        "layer_scale": 1.0 if weights.has(r"\.ls1\.") else None,
        "shuffle": False,
    }
    if not weights.has(r"^seg_head\."):
        empty = torch.zeros(1, widths[0] if widths else sum(channels))
        weights.tensors |= {"seg_head.weight": empty, "seg_head.bias": torch.zeros(1)}
    with torch.device("meta"):
        model = SemanticSegmenter(in_channels, weights.shape("seg_head.weight")[0], backbone)
    return weights.fill(
        model, partial(pointcept_name, variant=variant), _UNUSED, f"the setting patch_size={patch_size}"
    )


def pointcept_name(name: str, variant: str) -> str:
    """What the authors call an entry of the model's state dict, without `backbone.`."""
    if down := re.fullmatch(r"backbone\.downs\.(\d+)\.(linear|norm)(.*)", name):
        return f"enc.enc{int(down[1]) + 1}.down.{'proj' if down[2] == 'linear' else 'norm.0'}{down[3]}"
    for ours, theirs in _SPELLINGS:
        name = re.sub(ours, theirs, name)
    return name.replace(".cpe.", ".conv.") if VARIANTS[variant].separate_blocks else name


def convert(state_dict: Mapping[str, Any], backbone: Mapping[str, Any]) -> SemanticSegmenter:
    """`from_pointcept_weights` with the settings of a backbone's description."""
    keys = "variant", "voxel_size", "patch_size", "heads", "decoder_heads", "rope_base", "rope_voxel"
    return from_pointcept_weights(state_dict, **{key: backbone[key] for key in keys if key in backbone})
