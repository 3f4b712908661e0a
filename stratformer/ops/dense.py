from __future__ import annotations
import torch
from torch import Tensor
from torch.nn import functional as F


def fused_linear(x, weight, bias=None, *, norm=None, residual=None, row_scale=None):
    if norm is not None:
        x = F.layer_norm(x, x.shape[1:], *norm)
    y = F.linear(x, weight, bias)
    if row_scale is not None:
        y = y * row_scale[:, None]
    return y if residual is None else residual + y


def residual_mlp(x, norm, first, second, row_scale=None):
    return fused_linear(F.gelu(fused_linear(x, *first, norm=norm)), *second, residual=x, row_scale=row_scale)
