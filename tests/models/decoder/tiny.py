"""Small panoptic models and scenes: balls of two thing classes (1 and 2) over a floor (class 0)."""

import torch

from stratformer import PointBatch
from stratformer.models import PanopticSegmenter

BACKBONE = {"voxel_size": 0.1, "channels": [8, 16, 16], "depths": [1, 1, 1], "heads": [1, 2, 2], "bins_per_window": 4}
SMALL = {"num_queries": 6, "width": 16, "heads": 2, "feedforward": 24}
MASK3D = {
    "queries": "points",
    "seed_features": False,
    "centre_votes": False,
    "iou_scores": False,
    "rounds": 2,
    "position_voxels": None,
}
LEARNED = {**MASK3D, "queries": "learned", "level_embedding": True, "pre_norm": True, "shared_rounds": False}
RECIPES = {"default": {}, "mask3d": MASK3D, "learned": LEARNED, "superpoints": {"superpoints": "mean"}}


def tiny_model(backbone=BACKBONE, **decoder):
    torch.manual_seed(0)
    return PanopticSegmenter(3, 3, [1, 2], backbone, SMALL | decoder)


def scene(size, objects=3, seed=0):
    generator = torch.Generator().manual_seed(seed + size)
    instances = torch.randint(-1, objects, (size,), generator=generator)
    centres = torch.rand(objects + 1, 3, generator=generator) * 2
    xyz = centres[instances] + 0.1 * torch.randn(size, 3, generator=generator)
    floor = torch.rand(size, 3, generator=generator) * torch.tensor([2, 2, 0.02])
    xyz = torch.where(instances[:, None] < 0, floor, xyz)
    labels = torch.where(instances < 0, 0, 1 + instances % 2)
    features = torch.eye(3)[labels] + 0.3 * torch.randn(size, 3, generator=generator)
    superpoints = 1000 * (instances + 1) + (xyz[:, 0] * 4).long().abs()
    return {"xyz": xyz, "features": features, "labels": labels, "instances": instances, "superpoints": superpoints}


def batch_of(*scenes, model=None):
    offsets = torch.tensor([0, *(len(scene["xyz"]) for scene in scenes)]).cumsum(0)
    batch = PointBatch(offsets=offsets, **{name: torch.cat([scene[name] for scene in scenes]) for name in scenes[0]})
    if model is not None:
        batch.geometry = model.geometry_builder(batch.xyz, batch.offsets)
    return batch


def loss_settings(model):
    return {"assignment": "seeds" if model.decoder.settings.centre_votes else "hungarian"}


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}
