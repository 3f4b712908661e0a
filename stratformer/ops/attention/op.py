"""Registers attention with `torch.library`, so that autograd and `torch.compile` see one opaque op.

The op takes the fields of a `Problem` and a backend's name. With k and v None, q is packed [N, 3, H, D], and so is
its gradient.
"""

from typing import Any

import torch
from torch import Tensor
from torch.library import register_autograd, register_fake

from stratformer.ops.attention.backends import choose_backend
from stratformer.ops.attention.backends.problem import Gradients, Problem, sum_dtype
from stratformer.ops.native.buffers import empty_result
from stratformer.ops.operators import operator

_PROBLEM = (
    "Tensor q, Tensor? k, Tensor? v, Tensor? query_table, Tensor? key_table, Tensor? value_table, Tensor? bias, "
    "Tensor? mask, Tensor query_offsets, Tensor? query_index, Tensor key_offsets, Tensor? key_index, "
    "Tensor? query_rank, Tensor? key_rank, Tensor? query_xyz, Tensor? key_xyz, Tensor? seed, "
    "float scale, float position_offset, float inverse_step, bool causal, float dropout"
)
_UPSTREAM = "Tensor out, Tensor lse, Tensor grad_out, Tensor grad_lse, bool bias_gradient"
_NUM_TENSORS = Problem._fields.index("scale")
_BIAS = Problem._fields.index("bias")


def _unpacked(tensors: tuple[Any, ...] | list[Any]) -> tuple[Any, ...]:
    return (*tensors[0].unbind(1), *tensors[3:]) if tensors[1] is None else tuple(tensors)


def _forward(backend: str, *fields: Any) -> tuple[Tensor, Tensor]:
    problem = Problem(*_unpacked(fields))
    module = choose_backend(backend, problem.q.device, problem.q.dtype).module
    with torch.autocast(problem.q.device.type, enabled=False):
        return module.forward(problem)


def _fake_forward(backend: str, *fields: Any) -> tuple[Tensor, Tensor]:
    q, _, v = _unpacked(fields)[:3]
    return q.new_empty((*q.shape[:2], v.shape[2])), q.new_empty(q.shape[:2], dtype=sum_dtype(q.dtype))


def _differentiated(fields: tuple[Any, ...], bias_gradient: bool) -> list[Tensor | None]:
    return [*fields[:_BIAS], fields[_BIAS] if bias_gradient else None]


def _empty_gradients(fields: tuple[Any, ...], bias_gradient: bool) -> list[Tensor | None]:
    return [None if x is None else empty_result(x, x.shape) for x in _differentiated(fields, bias_gradient)]


def _backward(
    out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor, bias_gradient: bool, backend: str, *fields: Any
) -> list[Tensor]:
    problem, gradients = Problem(*_unpacked(fields)), _empty_gradients(fields, bias_gradient)
    module = choose_backend(backend, problem.q.device, problem.q.dtype).module
    with torch.autocast(problem.q.device.type, enabled=False):
        module.backward(problem, out, lse, grad_out, grad_lse, Gradients(*_unpacked(gradients)))
    return [gradient for gradient in gradients if gradient is not None]


def _fake_backward(
    out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor, bias_gradient: bool, backend: str, *fields: Any
) -> list[Tensor]:
    return [gradient for gradient in _empty_gradients(fields, bias_gradient) if gradient is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.backend, *fields = inputs
    ctx.settings = fields[_NUM_TENSORS:]
    ctx.save_for_backward(*output, *fields[:_NUM_TENSORS])


def _differentiate(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    fields, bias_gradient = (*tensors, *ctx.settings), ctx.needs_input_grad[1 + _BIAS]
    computed = iter(attention_backward(out, lse, grad_out, grad_lse, bias_gradient, ctx.backend, *fields))
    gradients = [None if x is None else next(computed) for x in _differentiated(fields, bias_gradient)]
    return (None, *gradients, *[None] * (len(fields) - len(gradients)))


attention = operator("attention", f"(str backend, {_PROBLEM}) -> (Tensor, Tensor)", differentiable=True)(_forward)
attention_backward = operator("attention_backward", f"({_UPSTREAM}, str backend, {_PROBLEM}) -> Tensor[]")(_backward)
register_fake(attention, _fake_forward)
register_fake(attention_backward, _fake_backward)
register_autograd(attention, _differentiate, setup_context=_save)
