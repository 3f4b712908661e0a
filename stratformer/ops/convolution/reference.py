"""The convolution in plain torch: the specification and the fallback. It gathers one tap's rows at a time.

A backend is a module with these two functions. `weight` is [out, taps, in], and all floats have one dtype.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from stratformer.ops.attention.backends.problem import sum_dtype


def convolve(x: Tensor, table: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    """[N, in] -> [N, out], or if `transposed` the adjoint map, [N, out] -> [N, in]."""
    matrices = weight.permute(1, 0, 2).flip(0) if transposed else weight.permute(1, 2, 0)
    y = x.new_zeros((len(x), matrices.shape[2]), dtype=sum_dtype(x.dtype))
    for rows, matrix in zip(_taps(x, table), matrices, strict=True):
        y.addmm_(rows, matrix.to(y.dtype))
    return (y if bias is None else y + bias).to(x.dtype)


def weight_gradient(x: Tensor, table: Tensor, grad_y: Tensor) -> Tensor:
    """[out, taps, in]."""
    upstream = grad_y.T.to(sum_dtype(x.dtype))
    return torch.stack([upstream @ rows for rows in _taps(x, table)], dim=1).to(x.dtype)


def _taps(x: Tensor, table: Tensor) -> Iterator[Tensor]:
    with_zeros = torch.nn.functional.pad(x.to(sum_dtype(x.dtype)), (0, 0, 0, 1))
    return (with_zeros.index_select(0, torch.where(rows < 0, len(x), rows)) for rows in table.unbind(1))
