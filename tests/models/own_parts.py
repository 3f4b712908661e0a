"""Backbones and losses as a user writes them. Tests copy this file into a folder outside the package."""

import torch
from torch import nn

from stratformer.models import BackboneOutput, LevelFeatures


class Mine(nn.Module):
    def __init__(self, in_channels, voxel_size, width):
        super().__init__()
        self.channels = (width,)
        self.mlp = nn.Sequential(nn.Linear(in_channels, width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, batch):
        return BackboneOutput([LevelFeatures(self.mlp(batch.features), batch.xyz, batch.offsets)])


class Columns(Mine):
    """Adds a level that pools each scene's rows in fours, with geometry of its own."""

    def __init__(self, in_channels, width):
        super().__init__(in_channels, None, width)
        self.channels = (width, width)
        self.geometry_builder = fours

    def forward(self, batch):
        (fine,), parents, offsets = super().forward(batch).levels, batch.geometry["parents"], batch.geometry["offsets"]
        firsts = torch.searchsorted(parents, torch.arange(offsets[-1]))
        return BackboneOutput([fine, LevelFeatures(fine.features[firsts], batch.xyz[firsts], offsets, down=parents)])


def fours(xyz, offsets):
    sizes = offsets.diff()
    coarse = nn.functional.pad(((sizes + 3) // 4).cumsum(0), (1, 0))
    within = torch.arange(len(xyz)) - offsets[:-1].repeat_interleave(sizes)
    return {"parents": coarse[:-1].repeat_interleave(sizes) + within // 4, "offsets": coarse}


class Tempered(nn.Module):
    def __init__(self, start=1.0):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(start))

    def forward(self, logits, batch):
        return nn.functional.cross_entropy(logits / self.temperature, batch.labels, ignore_index=-1)
