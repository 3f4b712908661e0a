import torch
from stratformer.ops.pooling import _gather


def kernel_point_sums(features, xyz, rows, kernel_points, reach):
    d = _gather(xyz, rows) - xyz[:, None]
    w = (1 - (d[:, :, None] - kernel_points).norm(dim=-1) / reach).clamp_min(0) * (rows >= 0)[..., None]
    return _gather(features, rows).transpose(1, 2) @ w.to(features.dtype)
