"""Fused attention for NVIDIA and AMD GPUs: launches the kernels on the current stream, and never waits for them."""

import torch
import triton
from torch import Tensor

from stratformer.ops.attention.backends.problem import Gradients, Problem
from stratformer.ops.attention.backends.triton import launching
from stratformer.ops.attention.backends.triton.arguments import (
    Arguments,
    Partials,
    Saved,
    Sum,
    kernel_arguments,
    kernel_constants,
    strided,
)
from stratformer.ops.attention.backends.triton.backward_kernels import (
    FIXED_POINT_UNITS,
    SMALLEST_SCALE,
    backward_kernel,
)
from stratformer.ops.attention.backends.triton.forward_kernels import forward_kernel, merge_kernel
from stratformer.ops.attention.backends.triton.plan import (
    Plan,
    TileShape,
    WorkList,
    padded,
    resident_programs,
    row_tile,
    table_tile,
)
from stratformer.ops.attention.backends.triton.table_kernels import table_kernel


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    dtype, problem = problem.q.dtype, _runnable(problem)
    q, (num_queries, heads), value_width = problem.q, problem.q.shape[:2], problem.v.shape[2]
    out = q.new_zeros((num_queries, heads, value_width))
    lse = q.new_full((num_queries, heads), -torch.inf, dtype=torch.float32)
    if _is_empty(problem):
        return out.to(dtype), lse

    plan = Plan(problem, row_tile(problem))
    split = plan.split_work() if plan.splits else None
    state = (1 if split is None else split.size, heads, plan.shape.queries)
    weighted = lse.new_empty((*state, padded(value_width)))
    partials = Partials((split or plan.work).starts, lse.new_empty(state), lse.new_empty(state), weighted)
    a, c = kernel_arguments(problem), kernel_constants(problem, plan.shape)
    for kernel, work in ((forward_kernel, plan.work), (merge_kernel, split)):
        if work is not None:
            grid = (work.size * heads,)
            launching.launch(kernel, grid, a, c, work, partials, out, lse, like=q, num_warps=plan.shape.warps)
    return out.to(dtype), lse


def backward(
    problem: Problem, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor, gradients: Gradients
) -> None:
    if _is_empty(problem):
        for gradient in gradients:
            if gradient is not None:
                gradient.zero_()
        return
    problem = _runnable(problem)
    out, grad_out = out.to(problem.q.dtype), grad_out.to(problem.q.dtype)
    saved = Saved(strided(out), strided(grad_out), lse.contiguous(), grad_lse.contiguous())
    a = kernel_arguments(problem)
    plan = Plan(problem, row_tile(problem))
    _row_gradients(problem, plan, a, saved, gradients)
    if problem.num_bins:
        shape = table_tile(problem)
        work = plan.work if shape.queries == plan.shape.queries else Plan(problem, shape).work
        _table_gradients(problem, shape, work, a, saved, gradients)


def _row_gradients(problem: Problem, plan: Plan, a: Arguments, saved: Saved, gradients: Gradients) -> None:
    common = a, kernel_constants(problem, plan.shape), plan.work, saved
    heads = problem.q.shape[1]
    grad_bias = None if gradients.bias is None else gradients.bias.new_zeros((len(gradients.bias), heads))
    targets = gradients.q, gradients.k, gradients.v

    def zeros(dtype: torch.dtype) -> list[Tensor]:
        sizes = [-(-target.numel() // 4) * 4 for target in targets]  # Each starts on 16 bytes, as Triton prefers.
        parts = problem.q.new_zeros(sum(sizes), dtype=dtype).split(sizes)
        return [part[: target.numel()].view(target.shape) for part, target in zip(parts, targets, strict=True)]

    def add_to(sums: list[Sum]) -> None:
        grid = (plan.work.size * heads,)
        launching.launch(backward_kernel, grid, *common, *sums, grad_bias, like=problem.q, num_warps=plan.shape.warps)

    if torch.are_deterministic_algorithms_enabled():
        largest, totals = zeros(torch.int32), zeros(torch.int64)
        add_to([Sum(None, bits) for bits in largest])
        add_to([Sum(total, bits) for total, bits in zip(totals, largest, strict=True)])
        scales = (bits.view(torch.float32).clamp_min(SMALLEST_SCALE.value) for bits in largest)
        totals = [total / FIXED_POINT_UNITS.value * scale for total, scale in zip(totals, scales, strict=True)]
    else:
        totals = zeros(torch.float32)
        add_to([Sum(total, None) for total in totals])

    for target, total in zip(targets, totals, strict=True):
        target.copy_(total)
    if gradients.bias is not None and grad_bias is not None:
        gradients.bias.copy_(grad_bias.sum_to_size(gradients.bias.shape))


def _table_gradients(
    problem: Problem, shape: TileShape, work: WorkList, a: Arguments, saved: Saved, gradients: Gradients
) -> None:
    common = a, kernel_constants(problem, shape), work, saved
    heads, bins = problem.q.shape[1], problem.num_bins
    bin_blocks = triton.cdiv(bins, shape.bins)
    shares = min(work.size, max(1, resident_programs(problem.q.device) // (heads * bin_blocks)))
    targets = gradients.query_table, gradients.key_table, gradients.value_table
    sums = [None if table is None else table.new_empty((shares, heads, 3, bins, table.shape[2])) for table in targets]
    launching.launch(table_kernel, (heads, bin_blocks, shares), *common, *sums, like=problem.q, num_warps=shape.warps)
    for target, by_share in zip(targets, sums, strict=True):
        if target is not None and by_share is not None:
            torch.sum(by_share, 0, out=target.permute(1, 3, 0, 2))


def _is_empty(problem: Problem) -> bool:
    return 0 in (*problem.q.shape[:2], len(problem.k), len(problem.query_offsets) - 1)


def _runnable(problem: Problem) -> Problem:
    q, k, v = map(launching.runnable, problem[:3])
    return problem._replace(q=q, k=k, v=v)
