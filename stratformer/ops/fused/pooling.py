"""Sums and maxima over lists of neighbours: compiled on the CPU, in plain torch elsewhere.

`rows` [targets, k] lists rows of `features` [sources, channels], and -1 stands for none. Gradients go to the features
only, and on the CPU they repeat bit for bit.
"""

from typing import Any

import torch
from torch import Tensor
from torch.library import register_autograd, register_fake

from stratformer.ops.fused.calls import call_with_neighbours, check_shape, runs_compiled
from stratformer.ops.native.buffers import empty_result
from stratformer.ops.operators import operator


def neighbour_sum(features: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """[targets, channels]: the sum of each list's features, times `weights` [targets, k]."""
    if not runs_compiled(features, rows, weights):
        weights = torch.where(rows < 0, 0, weights.detach())
        return (gather_lists(features, rows) * weights[..., None]).sum(dim=1).to(features.dtype)
    return _sum(features.float(), rows, weights.detach().float()).to(features.dtype)


def neighbour_max(features: Tensor, rows: Tensor) -> Tensor:
    """[targets, channels]: each channel's maximum over a list, whose first entry must be a row."""
    if not runs_compiled(features, rows):
        return gather_lists(features, rows).max(dim=1).values
    return _max(features.float(), rows)[0].to(features.dtype)


def gather_lists(values: Tensor, rows: Tensor) -> Tensor:
    """[targets, k, channels]. A gap repeats its list's first row, so that it never brings in another scene's NaN."""
    rows = torch.where(rows < 0, rows[:, :1].clamp_min(0), rows)
    # Unlike values[rows], this has a deterministic backward pass on the CPU.
    return values.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def _empty_pooled(features: Tensor, rows: Tensor) -> Tensor:
    (_, channels), (targets, _) = features.shape, rows.shape
    return empty_result(features, (targets, channels))


@operator("neighbour_sum", differentiable=True)
def _sum(features: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    check_shape("weights", weights, *rows.shape)
    out = _empty_pooled(features, rows)
    call_with_neighbours("sf_neighbour_sum", rows, features.shape, features, weights, out)
    return out


@operator("neighbour_max", differentiable=True)
def _max(features: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    out, winners = _empty_maxima(features, rows)
    call_with_neighbours("sf_neighbour_max", rows, features.shape, features, out, winners)
    return out, winners


def _empty_maxima(features: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    out = _empty_pooled(features, rows)
    return out, torch.empty_like(out, dtype=torch.uint8)


@operator("pooling_backward")
def _backward(grad_out: Tensor, rows: Tensor, routes: Tensor, sources: int) -> Tensor:
    """`routes` are the weights of a sum or the winners of a maximum."""
    grad = _empty_gradient(grad_out, rows, routes, sources)
    kernel = "sf_neighbour_sum_backward" if routes.is_floating_point() else "sf_neighbour_max_backward"
    call_with_neighbours(kernel, rows, grad.shape, grad_out, routes, grad)
    return grad


def _empty_gradient(grad_out: Tensor, rows: Tensor, routes: Tensor, sources: int) -> Tensor:
    return empty_result(grad_out, (sources, grad_out.shape[1]))


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
    features, rows, *weights = inputs
    ctx.sources = features.shape[0]
    ctx.save_for_backward(rows, weights[0] if weights else output[1])


def _differentiate(ctx: Any, grad_out: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    return _backward(grad_out, *ctx.saved_tensors, ctx.sources), *[None] * (len(ctx.needs_input_grad) - 1)


register_fake(_sum, lambda features, rows, weights: _empty_pooled(features, rows))
register_fake(_max, _empty_maxima)
register_fake(_backward, _empty_gradient)
register_autograd(_sum, _differentiate, setup_context=_save)
register_autograd(_max, _differentiate, setup_context=_save)
