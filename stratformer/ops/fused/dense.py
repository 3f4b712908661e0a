"""Linear layers fused with what surrounds them: LayerNorm, GELU, a factor per row and a residual.

On the CPU in float32 one kernel does all of it on rows that stay in the cache, and only its input is kept for the
backward pass. Everywhere else, and under autocast, the plain torch that defines these functions runs.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.library import register_autograd, register_fake
from torch.nn import functional as F

from stratformer.ops.fused.calls import call, check_shape, runs_compiled
from stratformer.ops.native.buffers import empty_result
from stratformer.ops.operators import operator

Affine = tuple[Tensor, Tensor]
_PARAMETERS = "norm_weight", "norm_bias", "first_weight", "first_bias", "second_weight", "second_bias"
_SCHEMA = ", ".join(f"Tensor? {name}" for name in ("row_scale", *_PARAMETERS))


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


def normalise(x: Tensor, norm: Any, gelu: bool = False, residual: Tensor | None = None) -> Tensor:
    """residual + GELU(norm(x)) for an `nn.LayerNorm` or `nn.BatchNorm1d`. It is fused in inference alone."""
    weight, bias, by_row = norm.weight, norm.bias, isinstance(norm, nn.LayerNorm)
    if torch.is_grad_enabled() or norm.training or not _fuses((x, weight, bias, residual)):
        # Untransposed, GELU goes to oneDNN, which compiles and keeps a kernel for each new number of rows.
        y = F.gelu(norm(x).T).T if gelu else norm(x)
        return y if residual is None else residual + y
    if not by_row:
        weight = weight * (norm.running_var + norm.eps).rsqrt()
        bias = bias - weight * norm.running_mean
    return _normalise(x, weight, bias, by_row, gelu, residual)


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


def _pointers(parameters: Sequence[Tensor | None]) -> _Parameters:
    return _Parameters(*(None if tensor is None else tensor.data_ptr() for tensor in parameters))


def _call(name: str, x: Tensor, row_scale: Tensor | None, parameters: Sequence[Any], *arguments: Any) -> None:
    parameters = [None if tensor is None else tensor.contiguous() for tensor in parameters]
    call(name, x, *x.shape, len(parameters[2]), row_scale, _pointers(parameters), *arguments)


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


@operator("dense", f"(Tensor x, Tensor? residual, {_SCHEMA}) -> Tensor", differentiable=True)
def _dense(x: Tensor, residual: Tensor | None, row_scale: Tensor | None, *parameters: Any) -> Tensor:
    y = _empty_output(x, residual, row_scale, *parameters)
    _call("sf_dense", x, row_scale, parameters, residual, y)
    return y


def _empty_gradients(grad_y: Tensor, x_gradient: bool, x: Tensor, _: Tensor | None, *parameters: Any) -> list[Tensor]:
    wanted = x if x_gradient else None, *parameters
    return [empty_result(tensor, tensor.shape) for tensor in wanted if tensor is not None]


def _with_gaps(gradients: list[Tensor], x_gradient: bool, parameters: Sequence[Any]) -> list[Tensor | None]:
    """The gradients of x and of each parameter. An op cannot return None among them."""
    given = iter(gradients)
    return [next(given) if wanted else None for wanted in (x_gradient, *(tensor is not None for tensor in parameters))]


@operator("dense_backward", f"(Tensor grad_y, bool x_gradient, Tensor x, {_SCHEMA}) -> Tensor[]")
def _backward(grad_y: Tensor, x_gradient: bool, x: Tensor, row_scale: Tensor | None, *parameters: Any) -> list[Tensor]:
    gradients = _empty_gradients(grad_y, x_gradient, x, row_scale, *parameters)
    grad_x, *targets = _with_gaps(gradients, x_gradient, parameters)
    _call("sf_dense_backward", x, row_scale, parameters, grad_y, grad_x, _pointers(targets))
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], *inputs[2:])


def _differentiate(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
    x, row_scale, *parameters = ctx.saved_tensors
    x_gradient, residual_gradient = ctx.needs_input_grad[:2]
    computed = _backward(grad_y, x_gradient, x, row_scale, *parameters)
    grad_x, *gradients = _with_gaps(computed, x_gradient, parameters)
    return grad_x, grad_y if residual_gradient else None, None, *gradients


@operator("normalise")
def _normalise(x: Tensor, weight: Tensor, bias: Tensor, by_row: bool, gelu: bool, residual: Tensor | None) -> Tensor:
    for name, tensor in ("the input of a norm", x), ("residual", residual):
        check_shape(name, tensor, len(x), len(weight))
    y = empty_result(x, x.shape)
    call("sf_normalise", x, *x.shape, weight, bias, by_row, gelu, residual, y)
    return y


register_fake(_normalise, lambda x, *_: x.new_empty(x.shape))
register_fake(_dense, _empty_output)
register_fake(_backward, _empty_gradients)
register_autograd(_dense, _differentiate, setup_context=_save)
