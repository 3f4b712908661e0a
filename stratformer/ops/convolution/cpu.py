"""The kernels of csrc/layers/sparse_conv.cpp. They compute in float32, to which bf16 and fp16 are widened."""

from torch import Tensor

from stratformer.ops.fused.calls import call_with_neighbours
from stratformer.ops.native.buffers import empty_result


def convolve(x: Tensor, table: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    operands = x.float(), weight.float(), None if bias is None else bias.float()
    y = empty_result(operands[0], (len(x), weight.shape[2 if transposed else 0]))
    call_with_neighbours("sf_sparse_conv", table, x.shape, *operands, y.shape[1], transposed, y)
    return y.to(x.dtype)


def weight_gradient(x: Tensor, table: Tensor, grad_y: Tensor) -> Tensor:
    operands = x.float(), grad_y.float()
    gradient = empty_result(operands[0], (grad_y.shape[1], table.shape[1], x.shape[1]))
    call_with_neighbours("sf_sparse_conv_weight_gradient", table, x.shape, *operands, len(gradient), gradient)
    return gradient.to(x.dtype)
