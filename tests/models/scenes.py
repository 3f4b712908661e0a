"""Tiny backbones and random batches."""

import torch

from stratformer import PointBatch
from stratformer.models import SemanticSegmenter

TINY = {"voxel_size": 0.05, "channels": [16, 24, 32], "depths": [2, 2, 1], "heads": [1, 2, 2], "bins_per_window": 4}
VARIANTS = {
    "stratified": {},
    "swin": {"sparse_key_scale": 0},
    "convolutional": {"level0_attention": False},
    "point-wise": {"norm": "layer", "point_mlp": 8, "level0_attention": False},
}

_ENCODER = {"kind": "serialized", "voxel_size": 0.05, "channels": [12, 12, 24], "depths": [1, 4, 1], "heads": [1, 2, 2]}
_ENCODER |= {"patch_size": 16, "drop_path": 0.2}
_DECODER = {"decoder_channels": [12, 12], "decoder_depths": [2, 1], "decoder_heads": [1, 2]}
SERIALIZED = {
    **{variant: _ENCODER | _DECODER | {"variant": variant} for variant in ("ptv3", "ptv3_2023", "ptv3_rpe")},
    "sonata": _ENCODER | {"variant": "sonata", "layer_scale": 0.5},
    "utonia": _ENCODER | {"variant": "utonia"},
    "litept": _ENCODER | _DECODER | {"variant": "litept", "attention_levels": [1, 2], "decoder_depths": [0, 0]},
}


def tiny_model(seed=0, **backbone):
    """Its weights are far from their small start, so that every part matters to the logits."""
    torch.manual_seed(seed)
    model = SemanticSegmenter(4, 5, TINY | backbone)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def scene(size, seed=0):
    """A slab with about one point per voxel, and four features."""
    generator = torch.Generator().manual_seed(seed)
    side = 0.05 * max(size, 1) ** 0.5
    xyz = torch.rand(size, 3, generator=generator) * torch.tensor([side, side, 0.1])
    return xyz, torch.randn(size, 4, generator=generator)


def batch_of(*scenes):
    offsets = torch.tensor([0, *(len(xyz) for xyz, _ in scenes)]).cumsum(0)
    return PointBatch(*(torch.cat(parts) for parts in zip(*scenes, strict=True)), offsets)


def logits_and_gradients(model, batch, forward=None):
    model.zero_grad()
    logits = (model if forward is None else forward)(batch)
    labels = torch.arange(len(logits), device=logits.device) % logits.shape[1]
    torch.nn.functional.cross_entropy(logits.float(), labels).backward()
    return logits.detach(), {name: parameter.grad for name, parameter in model.named_parameters()}
