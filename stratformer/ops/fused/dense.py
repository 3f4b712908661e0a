"""Linear layers fused with what surrounds them: LayerNorm, GELU, a factor per row and a residual.

On the CPU in float32 one kernel does all of it on rows that stay in the cache, and only its input is kept for the
backward pass. Everywhere else, and under autocast, the plain torch that defines these functions runs.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from stratformer.ops import native
from stratformer.ops.fused.calls import check_shape, runs_compiled
from stratformer.ops.native.buffers import empty_result

Affine = tuple[Tensor, Tensor]
_PARAMETERS = "norm_weight", "norm_bias", "first_weight", "first_bias", "second_weight", "second_bias"


def fused_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm: Affine | None = None,
    residual: Tensor | None = None,
    row_scale: Tensor | None = None,
) -> Tensor:
    """residual + row_scale * Linear(LayerNorm(x)), without the parts that are None.

    Args:
        x: [N, in].
        weight: [out, in].
        norm: the weight and bias of the LayerNorm.
        residual: [N, out].
        row_scale: [N]. It gets no gradient.
    """
    norm_weight, norm_bias = norm or (None, None)
    operands = x, residual, row_scale, norm_weight, norm_bias, weight, bias, None, None
    return _dense(*operands) if _fuses(operands) else plain_dense(*operands)


def residual_mlp(x: Tensor, norm: Affine, first: Affine, second: Affine, row_scale: Tensor | None = None) -> Tensor:
    """x + row_scale * second(GELU(first(LayerNorm(x)))), each layer given as its weight and bias."""
    operands = x, None, row_scale, *norm, *first, *second
    return _dense(*operands) if _fuses(operands) else plain_dense(*operands)


def plain_dense(x: Tensor, residual: Tensor | None, row_scale: Tensor | None, *parameters: Any) -> Tensor:
    """The definition of the kernel."""
    norm_weight, norm_bias, first_weight, first_bias, second_weight, second_bias = parameters
    y = x if norm_weight is None else F.layer_norm(x, norm_weight.shape, norm_weight, norm_bias)
    y = F.linear(y, first_weight, first_bias)
    if second_weight is not None:
        y, residual = F.linear(F.gelu(y), second_weight, second_bias), x
    if row_scale is not None:
        y = y * row_scale.detach()[:, None].to(y.dtype)
    return y if residual is None else residual + y


def _fuses(operands: Sequence[Tensor | None]) -> bool:
    single = all(tensor is None or tensor.dtype == torch.float32 for tensor in operands)
    return single and runs_compiled(*operands) and not torch.is_autocast_enabled("cpu")


class _Parameters(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_void_p) for name in _PARAMETERS)


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("rows", "in_channels", "first_channels")),
        *((name, ctypes.c_void_p) for name in ("x", "row_scale")),
        ("parameters", _Parameters),
    )


def _addresses(tensors: Sequence[Tensor | None]) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


def _call(name: str, x: Tensor, row_scale: Tensor | None, parameters: Sequence[Any], *arguments: Any) -> None:
    operands = [None if tensor is None else tensor.contiguous() for tensor in (x, row_scale, *parameters)]
    addresses = _addresses(operands)
    problem = _Problem(*x.shape, parameters[2].shape[0], *addresses[:2], _Parameters(*addresses[2:]))
    native.call(name, problem, *arguments, torch.get_num_threads())


def _empty_output(x: Tensor, residual: Tensor | None, row_scale: Tensor | None, *parameters: Any) -> Tensor:
    rows, (first, inputs) = x.shape[0], parameters[2].shape
    shapes = (inputs,), (inputs,), (first, inputs), (first,), (inputs, first), (inputs,)
    for name, parameter, shape in zip(_PARAMETERS, parameters, shapes, strict=True):
        check_shape(name, parameter, *shape)
    outputs = first if parameters[4] is None else inputs
    check_shape("the input of a linear layer", x, rows, inputs)
    check_shape("residual", residual, rows, outputs)
    check_shape("row_scale", row_scale, rows)
    return empty_result(x, (rows, outputs))


def _forward(x: Tensor, residual: Tensor | None, row_scale: Tensor | None, *parameters: Any) -> Tensor:
    y = _empty_output(x, residual, row_scale, *parameters)
    _call("sf_dense", x, row_scale, parameters, None if residual is None else residual.contiguous(), y)
    return y


def _empty_gradients(x_gradient: bool, x: Tensor, parameters: Sequence[Any]) -> list[Tensor | None]:
    wanted = x if x_gradient else None, *parameters
    return [None if tensor is None else empty_result(tensor, tensor.shape) for tensor in wanted]


def _backward(grad_y: Tensor, x_gradient: bool, x: Tensor, row_scale: Tensor | None, *parameters: Any) -> list[Tensor]:
    grad_x, *gradients = everything = _empty_gradients(x_gradient, x, parameters)
    targets = _Parameters(*_addresses(gradients))
    _call("sf_dense_backward", x, row_scale, parameters, grad_y.contiguous(), grad_x, targets)
    return [gradient for gradient in everything if gradient is not None]


def _fake_backward(grad_y: Tensor, x_gradient: bool, x: Tensor, _: Tensor | None, *parameters: Any) -> list[Tensor]:
    return [gradient for gradient in _empty_gradients(x_gradient, x, parameters) if gradient is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], *inputs[2:])


def _differentiate(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
    x, row_scale, *parameters = ctx.saved_tensors
    x_gradient, residual_gradient = ctx.needs_input_grad[:2]
    computed = iter(_dense_backward(grad_y, x_gradient, x, row_scale, *parameters))
    grad_x = next(computed) if x_gradient else None
    gradients = [None if parameter is None else next(computed) for parameter in parameters]
    return grad_x, grad_y if residual_gradient else None, None, *gradients


_SCHEMA = ", ".join(f"Tensor? {name}" for name in ("row_scale", *_PARAMETERS))
_dense = torch.library.custom_op(
    "stratformer::dense", _forward, mutates_args=(), schema=f"(Tensor x, Tensor? residual, {_SCHEMA}) -> Tensor"
)
_dense_backward = torch.library.custom_op(
    "stratformer::dense_backward",
    _backward,
    mutates_args=(),
    schema=f"(Tensor grad_y, bool x_gradient, Tensor x, {_SCHEMA}) -> Tensor[]",
)
_dense.register_fake(_empty_output)
_dense_backward.register_fake(_fake_backward)
_dense.register_autograd(_differentiate, setup_context=_save)
