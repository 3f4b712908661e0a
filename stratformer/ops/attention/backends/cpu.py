"""The fused CPU kernels of csrc/attention. They compute in float32, to which bf16 and fp16 inputs are widened."""

import torch
from torch import Tensor

from stratformer.ops import native
from stratformer.ops.attention.backends import _cpu_structs as c
from stratformer.ops.attention.backends.problem import Gradients, Groups, Problem
from stratformer.ops.native.buffers import empty_result


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    dtype, problem = problem.q.dtype, _widened(problem)
    out = empty_result(problem.q, (*problem.q.shape[:2], problem.v.shape[2]))
    lse = problem.q.new_empty(problem.q.shape[:2])
    native.call("sf_attention_forward", _describe(problem), c.rows(out), lse, torch.get_num_threads())
    return out.to(dtype), lse


def backward(
    problem: Problem, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor, gradients: Gradients
) -> None:
    problem, out, grad_out = _widened(problem), c.readable(out), c.readable(grad_out)
    sums = [x if x.dtype == torch.float32 else empty_result(lse, x.shape) for x in gradients[:3]]
    *tables, bias = (None if x is None else x.zero_().data_ptr() for x in gradients[3:])
    native.call(
        "sf_attention_backward",
        _describe(problem),
        c.rows(out),
        lse.contiguous(),
        c.rows(grad_out),
        grad_lse.contiguous(),
        c.AttentionGradients(*map(c.rows, sums), c.Tables(*tables), bias),
        torch.get_num_threads(),
    )
    for gradient, total in zip(gradients[:3], sums, strict=True):
        if gradient is not total:
            gradient.copy_(total)


def _widened(problem: Problem) -> Problem:
    return problem._replace(q=c.readable(problem.q), k=c.readable(problem.k), v=c.readable(problem.v))


def _describe(problem: Problem) -> c.Attention:
    bias, mask = problem.bias, problem.mask
    lists = problem.query_offsets, problem.query_index, problem.key_offsets, problem.key_index
    pair_capacity = min((len(per_pair) for per_pair in (bias, mask) if per_pair is not None), default=-1)
    return c.Attention(
        c.pattern(Groups(*lists, len(problem.q), len(problem.k), pair_capacity), problem.q.shape[1]),
        *map(c.rows, (problem.q, problem.k, problem.v)),
        c.Tables(*map(c.address, problem.tables)),
        *map(c.address, (problem.query_xyz, problem.key_xyz, bias, mask, problem.query_rank, problem.key_rank)),
        problem.num_bins,
        0 if bias is None else bias.shape[1],
        0 if mask is None else mask.shape[1],
        problem.causal,
        0 if problem.seed is None else int(problem.seed),
        problem.drop_threshold,
        problem.scale,
        problem.position_offset,
        problem.inverse_step,
        problem.keep_scale,
    )
