"""Submanifold sparse convolution, registered with `torch.library` so that autograd and `torch.compile` see one op."""

import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.library import register_autograd, register_fake

from stratformer.ops.attention.backends import choose_backend
from stratformer.ops.attention.checks import check_tensor, common_dtype
from stratformer.ops.operators import operator
from stratformer.structures.checks import check_same_device


def sparse_conv(x: Tensor, table: Tensor, weight: Tensor, bias: Tensor | None = None, backend: str = "auto") -> Tensor:
    """A 3D convolution over occupied voxels only, [N, in] -> [N, out]. Results repeat bit for bit.

    Args:
        x: [N, in], a row per voxel.
        table: [N, K ** 3] from `voxel_neighbours`. The backward pass relies on its symmetry.
        weight: [out, K, K, K, in].
        bias: [out].
        backend: as for `sparse_attention`; "scatter" runs the reference, which scatters nothing.
    """
    check_tensor("x", x, "N", "in")
    check_tensor("weight", weight, "out", "K", "K", "K", x.shape[1])
    weight = weight.flatten(1, 3)
    check_tensor("table", table, x.shape[0], weight.shape[1], floating=False)
    if table.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"table must be int32 or int64, got {table.dtype}")
    if bias is not None:
        check_tensor("bias", bias, weight.shape[0])
    check_same_device(x=x, table=table, weight=weight, bias=bias)
    # The CPU kernel computes in float32, so rounding its operands for autocast would only cost time.
    lower = x.is_cuda and torch.is_autocast_enabled("cuda") and x.dtype != torch.float64
    dtype = torch.get_autocast_dtype("cuda") if lower else common_dtype(x=x, weight=weight)
    return _convolve(
        x.to(dtype), table.int(), weight.to(dtype), None if bias is None else bias.to(dtype), False, backend
    )


def _backend(name: str, x: Tensor) -> ModuleType:
    chosen = choose_backend(name, x.device, x.dtype).name
    return importlib.import_module(f"{__package__}.{'reference' if chosen == 'scatter' else chosen}")


@operator("sparse_conv", differentiable=True)
def _convolve(x: Tensor, table: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, backend: str) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return _backend(backend, x).convolve(x, table, weight, bias, transposed)


@operator("sparse_conv_weight_gradient")
def _weight_gradient(x: Tensor, table: Tensor, grad_y: Tensor, backend: str) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return _backend(backend, x).weight_gradient(x, table, grad_y)


@register_fake(_convolve)
def _(x: Tensor, table: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, backend: str) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[2 if transposed else 0])


@register_fake(_weight_gradient)
def _(x: Tensor, table: Tensor, grad_y: Tensor, backend: str) -> Tensor:
    return x.new_empty(grad_y.shape[1], table.shape[1], x.shape[1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, _, ctx.transposed, ctx.backend = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
    x, table, weight = ctx.saved_tensors
    for_x, _, for_weight, for_bias = ctx.needs_input_grad[:4]
    inputs, outputs = (grad_y, x) if ctx.transposed else (x, grad_y)
    grad_x = _convolve(grad_y, table, weight, None, not ctx.transposed, ctx.backend) if for_x else None
    grad_weight = _weight_gradient(inputs, table, outputs, ctx.backend) if for_weight else None
    return grad_x, None, grad_weight, grad_y.sum(0) if for_bias else None, None, None


register_autograd(_convolve, _differentiate, setup_context=_save)
