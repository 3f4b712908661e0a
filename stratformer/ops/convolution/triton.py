"""The convolution for NVIDIA and AMD GPUs, as matrix products whose rows are gathered on the way into the tile.

Each result has one writer and is summed in a fixed order, so there are no atomics. Rows are numbered in 64 bits.
"""

# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stratformer.ops.attention.backends.triton import launching
from stratformer.ops.attention.backends.triton.plan import padded, resident_programs

_ROWS, _LEAST_PART_ROWS = 64, 1024


def convolve(x: Tensor, table: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    dtype, (x, weight) = x.dtype, map(_operand, (x, weight))
    taps, inputs, outputs = table.shape[1], x.shape[1], weight.shape[2 if transposed else 0]
    y = x.new_empty((len(x), outputs))
    if y.numel():
        block = min(padded(outputs), 64)
        grid = triton.cdiv(len(x), _ROWS), triton.cdiv(outputs, block)
        tensors = x, table.contiguous(), weight, None if bias is None else bias.contiguous(), y
        sizes = taps, inputs, outputs, _ROWS, min(padded(inputs), 32), block
        launching.launch(convolve_kernel, grid, *tensors, len(x), *sizes, transposed, launching.precision(x), like=x)
    return y.to(dtype)


def weight_gradient(x: Tensor, table: Tensor, grad_y: Tensor) -> Tensor:
    dtype, (x, grad_y) = x.dtype, map(_operand, (x, grad_y))
    taps, inputs, outputs = table.shape[1], x.shape[1], grad_y.shape[1]
    if 0 in (len(x), inputs, outputs):
        return x.new_zeros((outputs, taps, inputs), dtype=dtype)
    blocks = min(padded(inputs), 64), min(padded(outputs), 64)
    tiles = triton.cdiv(inputs, blocks[0]) * triton.cdiv(outputs, blocks[1])
    parts = max(1, min(len(x) // _LEAST_PART_ROWS, resident_programs(x.device) // (taps * tiles)))
    sums = x.new_empty((parts, outputs, taps, inputs), dtype=torch.float32)
    values: tuple[Any, ...] = x, table.contiguous(), grad_y, sums, len(x), taps, inputs, outputs, _ROWS // 2, *blocks
    launching.launch(conv_weight_kernel, (tiles, taps, parts), *values, launching.precision(x), like=x)
    return sums.sum(0).to(dtype)


def _operand(tensor: Tensor) -> Tensor:
    return launching.runnable(tensor).contiguous()


@triton.jit
def gather(matrix, rows, live, columns, WIDTH: tl.constexpr):
    mask = live[:, None] & (columns < WIDTH)[None, :]
    return tl.load(matrix + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :], mask=mask, other=0.0)


@triton.jit(do_not_specialize=["count"])
def convolve_kernel(
    x,
    table,
    weight,
    bias,
    y,
    count,
    TAPS: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    BR: tl.constexpr,
    BI: tl.constexpr,
    BO: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """The grid is (blocks of rows, blocks of outputs). A tap that none of a block's rows has is skipped."""
    rows = tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR)
    outputs = tl.program_id(1) * BO + tl.arange(0, BO)
    total = tl.full((BR, BO), 0.0, tl.float32)
    for tap in range(TAPS):
        sources = tl.load(table + rows * TAPS + tap, mask=rows < count, other=-1)
        if tl.max(sources, 0) >= 0:
            for first in range(0, IN, BI):
                inputs = first + tl.arange(0, BI)
                if TRANSPOSED:
                    matrix = gather(weight, inputs * TAPS + (TAPS - 1 - tap), inputs < IN, outputs, OUT)
                else:
                    matrix = tl.trans(gather(weight, outputs * TAPS + tap, outputs < OUT, inputs, IN))
                gathered = gather(x, sources, (sources >= 0) & (sources < count), inputs, IN)
                total = tl.dot(gathered, matrix, total, input_precision=PRECISION)
    if bias is not None:
        total += tl.load(bias + outputs, mask=outputs < OUT, other=0.0).to(tl.float32)[None, :]
    mask = (rows < count)[:, None] & (outputs < OUT)[None, :]
    tl.store(y + rows[:, None] * OUT + outputs[None, :], total.to(y.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["count"])
def conv_weight_kernel(
    x,
    table,
    grad_y,
    sums,
    count,
    TAPS: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    BR: tl.constexpr,
    BI: tl.constexpr,
    BO: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """The grid is (tiles of one tap's matrix, taps, parts of the rows), and `sums` is [parts, OUT, TAPS, IN]."""
    tap, part = tl.program_id(1), tl.program_id(2).to(tl.int64)
    inputs = tl.program_id(0) % ((IN + BI - 1) // BI) * BI + tl.arange(0, BI)
    outputs = tl.program_id(0) // ((IN + BI - 1) // BI) * BO + tl.arange(0, BO)
    total = tl.full((BO, BI), 0.0, tl.float32)
    start = part * BR
    while start < count:
        rows = start + tl.arange(0, BR)
        sources = tl.load(table + rows * TAPS + tap, mask=rows < count, other=-1)
        if tl.max(sources, 0) >= 0:
            live = (sources >= 0) & (sources < count)
            upstream = tl.trans(gather(grad_y, rows, live, outputs, OUT))
            # Matrix units truncate when they add, so each block starts from zero rather than from the running sum.
            total += tl.dot(upstream, gather(x, sources, live, inputs, IN), input_precision=PRECISION)
        start += tl.num_programs(2) * BR
    places = ((part * OUT + outputs) * TAPS + tap)[:, None] * IN + inputs[None, :]
    tl.store(sums + places, total, mask=(outputs < OUT)[:, None] & (inputs < IN)[None, :])
