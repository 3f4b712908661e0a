"""Rotary positions in three dimensions."""

import torch
from torch import Tensor

from stratformer.errors import InputError


def rotate_qk(qkv: Tensor, positions: Tensor, base: float) -> Tensor:
    """Turn q and k of `qkv` [N, 3, H, D] by `positions` [N, 3], so that q . k depends on their difference alone.

    A head is read as [axis 3, half 2, D / 6]. Channel j of both halves turns by position[axis] * base ** (-6 j / D).
    """
    if qkv.ndim != 4 or qkv.shape[1] != 3 or qkv.shape[3] % 6 or positions.shape != (qkv.shape[0], 3):
        raise InputError(
            "rotary positions need qkv [N, 3, heads, a multiple of 6] and positions [N, 3], "
            f"got {list(qkv.shape)} and {list(positions.shape)}"
        )
    count, dtype = qkv.shape[3] // 6, torch.promote_types(qkv.dtype, torch.float32)
    frequencies = base ** (torch.arange(count, device=qkv.device, dtype=dtype) / -count)
    angles = positions.to(dtype)[:, :, None] * frequencies
    angles = torch.cat([-angles, angles], dim=2).flatten(1)[:, None, None]  # whole heads, which vectorise
    partners = torch.arange(6 * count, device=qkv.device).view(3, 2, count).flip(1).flatten()
    qk, v = qkv.split([2, 1], dim=1)
    turned = torch.addcmul(qk * angles.cos(), qk.gather(3, partners.expand_as(qk)), angles.sin())
    return torch.cat([turned.to(qkv.dtype), v], dim=1)
