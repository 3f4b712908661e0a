"""The gathering half of a kernel point convolution: compiled on the CPU, in plain torch elsewhere."""

from typing import Any

import torch
from torch import Tensor
from torch.library import register_autograd, register_fake

from stratformer.ops.fused.calls import call_with_neighbours, check_shape, runs_compiled
from stratformer.ops.fused.pooling import gather_lists
from stratformer.ops.native.buffers import empty_result
from stratformer.ops.operators import operator


def kernel_point_sums(features: Tensor, xyz: Tensor, rows: Tensor, kernel_points: Tensor, reach: float) -> Tensor:
    """For point i and kernel point p, the sum over neighbours j of f_j * max(0, 1 - |x_j - x_i - K_p| / reach).

    Args:
        features: [N, channels]. Only they get a gradient.
        xyz: [N, 3].
        rows: [N, k], each point's neighbours, -1 for none.
        kernel_points: [P, 3], at most 16.

    Returns:
        [N, channels, P].
    """
    if not runs_compiled(features, xyz, rows, kernel_points):
        return plain_kernel_point_sums(features, xyz, rows, kernel_points, reach)
    return _sums(features.float(), xyz.float(), rows, kernel_points.float(), float(reach)).to(features.dtype)


def plain_kernel_point_sums(features: Tensor, xyz: Tensor, rows: Tensor, kernel_points: Tensor, reach: float) -> Tensor:
    with torch.no_grad():
        relative = gather_lists(xyz, rows) - xyz[:, None]
        # Axis by axis, so that no temporary is larger than the result.
        squares = (relative[..., 0, None] - kernel_points[:, 0]).square_()
        for axis in (1, 2):
            squares += (relative[..., axis, None] - kernel_points[:, axis]).square_()
        influence = squares.sqrt_().div_(-reach).add_(1).clamp_min_(0).masked_fill_(rows[..., None] < 0, 0)
    return gather_lists(features, rows).transpose(1, 2) @ influence.to(features.dtype)


def _empty_sums(features: Tensor, xyz: Tensor, rows: Tensor, kernel_points: Tensor, reach: float) -> Tensor:
    size, channels = features.shape
    check_shape("xyz", xyz, size, 3)
    check_shape("rows", rows, size, rows.shape[-1])
    check_shape("kernel_points", kernel_points, kernel_points.shape[0], 3)
    return empty_result(features, (size, channels, kernel_points.shape[0]))


@operator("kernel_point_sums", differentiable=True)
def _sums(features: Tensor, xyz: Tensor, rows: Tensor, kernel_points: Tensor, reach: float) -> Tensor:
    out = _empty_sums(features, xyz, rows, kernel_points, reach)
    kernel = kernel_points, len(kernel_points), reach
    call_with_neighbours("sf_kernel_point_sums", rows, features.shape, features, xyz, *kernel, out)
    return out


@operator("kernel_point_sums_backward")
def _backward(grad_out: Tensor, xyz: Tensor, rows: Tensor, kernel_points: Tensor, reach: float) -> Tensor:
    grad = empty_result(grad_out, grad_out.shape[:2])
    kernel = kernel_points, len(kernel_points), reach
    call_with_neighbours("sf_kernel_point_sums_backward", rows, grad.shape, grad_out, xyz, *kernel, grad)
    return grad


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, *geometry, ctx.reach = inputs
    ctx.save_for_backward(*geometry)


def _differentiate(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    return _backward(grad_out, *ctx.saved_tensors, ctx.reach), None, None, None, None


register_fake(_sums, _empty_sums)
register_fake(_backward, lambda grad_out, *_: grad_out.new_empty(grad_out.shape[:2]))
register_autograd(_sums, _differentiate, setup_context=_save)
