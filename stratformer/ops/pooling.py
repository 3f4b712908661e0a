from __future__ import annotations
import torch


def _gather(features, rows):
    return features.index_select(0, rows.clamp_min(0).flatten()).unflatten(0, rows.shape)


def neighbour_sum(features, rows, weights):
    return (_gather(features, rows) * (weights * (rows >= 0))[..., None]).sum(1)


def neighbour_max(features, rows):
    return _gather(features, torch.where(rows < 0, rows[:, :1], rows)).max(1).values
