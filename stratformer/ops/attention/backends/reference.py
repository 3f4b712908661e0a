"""Attention in plain torch: the specification, the fallback and the oracle. Any device, float64 too.

It works on one row per pair, a bounded run of pairs at a time, and joins the runs with an online softmax.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from stratformer.ops.attention.backends.problem import Gradients, Problem, dropout_hash, position_bins, sum_dtype
from stratformer.structures.pattern import locate_pairs, pair_offsets, rows_at

CHUNK_ELEMENTS = 1 << 20  # pairs x heads x channels at a time


class Reducers(NamedTuple):
    """In-place reductions `(target, index, rows)` along the first axis."""

    add: Callable[[Tensor, Tensor, Tensor], object]
    maximum: Callable[[Tensor, Tensor, Tensor], object]


TORCH_REDUCERS = Reducers(
    add=lambda target, index, rows: target.index_add_(0, index, rows),
    maximum=lambda target, index, rows: target.scatter_reduce_(0, index[:, None].expand_as(rows), rows, "amax"),
)


class _Chunk:
    """A run of pairs with everything gathered that their logits and values need."""

    def __init__(self, problem: Problem, starts: Tensor, pairs: slice) -> None:
        self.problem, self.pairs = problem, pairs
        self.number = torch.arange(pairs.start, pairs.stop, device=starts.device)
        group, query_slot, key_slot = locate_pairs(self.number, starts, problem.query_offsets, problem.key_offsets)
        self.query, self.key = rows_at(problem.query_index, query_slot), rows_at(problem.key_index, key_slot)
        if problem.query_xyz is not None and problem.key_xyz is not None:
            xyz = problem.query_xyz[self.query], problem.key_xyz[self.key]
            self.bins = position_bins(*xyz, problem.position_offset, problem.inverse_step, problem.num_bins)

        dtype = sum_dtype(problem.q.dtype)
        self.q = problem.q.index_select(0, self.query).to(dtype) * problem.scale
        self.k = problem.k.index_select(0, self.key).to(dtype)
        self.value = problem.v.index_select(0, self.key).to(dtype) + self._look_up(problem.value_table)
        self.q_partner = self.k + self._look_up(problem.query_table)
        self.key_encoding = self._look_up(problem.key_table)

        logits = (self.q * self.q_partner + self.k * self.key_encoding).sum(-1)
        if problem.bias is not None:
            logits += problem.bias[pairs]
        if problem.mask is not None:
            logits.masked_fill_(~problem.mask[pairs], -torch.inf)
        if problem.causal:
            logits.masked_fill_(self._is_future(group, query_slot, key_slot)[:, None], -torch.inf)
        self.logits = logits

    def dropout_factor(self) -> Tensor | float:
        if self.problem.seed is None:
            return 1.0
        head = torch.arange(self.logits.shape[1], device=self.logits.device)
        kept = dropout_hash(self.problem.seed, self.number[:, None], head) >= self.problem.drop_threshold
        return kept.to(self.logits.dtype) * self.problem.keep_scale

    def _look_up(self, table: Tensor | None) -> Tensor | float:
        if table is None:
            return 0.0
        return sum(table[..., axis].contiguous().index_select(0, self.bins[:, axis]) for axis in range(3))

    def _is_future(self, group: Tensor, query_slot: Tensor, key_slot: Tensor) -> Tensor:
        problem = self.problem
        if problem.query_rank is not None and problem.key_rank is not None:
            return problem.key_rank[self.key] > problem.query_rank[self.query]
        return key_slot - problem.key_offsets[group + 1] > query_slot - problem.query_offsets[group + 1]


def pair_runs(pairs: int, elements_per_pair: int) -> Iterator[slice]:
    size = max(1, CHUNK_ELEMENTS // max(1, elements_per_pair))
    return (slice(first, min(first + size, pairs)) for first in range(0, pairs, size))


def _chunks(problem: Problem) -> Iterator[_Chunk]:
    starts = pair_offsets(problem.query_offsets, problem.key_offsets)
    width = problem.q.shape[1] * max(problem.q.shape[2], problem.v.shape[2])
    return (_Chunk(problem, starts, run) for run in pair_runs(int(starts[-1]), width))


def finite_shift(largest: Tensor) -> Tensor:
    """What to subtract from logits before exp: their maximum, or 0 where all are hidden (-inf - -inf is NaN)."""
    return largest.masked_fill(largest == -torch.inf, 0.0)


def forward(problem: Problem, reducers: Reducers = TORCH_REDUCERS) -> tuple[Tensor, Tensor]:
    q, dtype = problem.q, sum_dtype(problem.q.dtype)
    largest = q.new_full(q.shape[:2], -torch.inf, dtype=dtype)
    total = torch.zeros_like(largest)
    out = q.new_zeros((*q.shape[:2], problem.v.shape[2]), dtype=dtype)
    for chunk in _chunks(problem):
        rows, local = chunk.query.unique_consecutive(return_inverse=True)
        before = largest[rows]
        reducers.maximum(largest, chunk.query, chunk.logits)
        shift = finite_shift(largest[rows])
        decay = (before - shift).exp()
        total[rows] *= decay
        out[rows] *= decay[..., None]
        weights = (chunk.logits - shift[local]).exp()
        reducers.add(total, chunk.query, weights)
        reducers.add(out, chunk.query, (weights * chunk.dropout_factor())[..., None] * chunk.value)
    out /= total.masked_fill(total == 0, 1.0)[..., None]
    return out.to(q.dtype), finite_shift(largest) + total.log()


def backward(
    problem: Problem,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor,
    gradients: Gradients,
    reducers: Reducers = TORCH_REDUCERS,
) -> None:
    grad_out = grad_out.to(lse.dtype)
    delta = ((grad_out * out).sum(-1) - grad_lse).masked_fill(lse == -torch.inf, 0.0)
    shift = finite_shift(lse)
    grad_q, grad_k, grad_v = (lse.new_zeros(tensor.shape) for tensor in gradients[:3])
    by_axis = [None if table is None else lse.new_zeros((3, *table.shape[:3])) for table in problem.tables]
    if gradients.bias is not None:
        gradients.bias.zero_()

    for chunk in _chunks(problem):
        weights, kept = (chunk.logits - shift[chunk.query]).exp(), chunk.dropout_factor()
        upstream = grad_out.index_select(0, chunk.query)
        grad_logits = weights * ((upstream * chunk.value).sum(-1) * kept - delta[chunk.query])
        grad_value = (weights * kept)[..., None] * upstream
        per_channel = grad_logits[..., None]
        reducers.add(grad_q, chunk.query, per_channel * chunk.q_partner * problem.scale)
        reducers.add(grad_k, chunk.key, per_channel * (chunk.q + chunk.key_encoding))
        reducers.add(grad_v, chunk.key, grad_value)
        for table, rows in zip(by_axis, (per_channel * chunk.q, per_channel * chunk.k, grad_value), strict=True):
            if table is not None:
                for axis in range(3):
                    reducers.add(table[axis], chunk.bins[:, axis], rows)
        if gradients.bias is not None:
            gradients.bias[chunk.pairs] = grad_logits.sum_to_size(gradients.bias[chunk.pairs].shape)

    tables = (None if table is None else table.permute(1, 2, 3, 0) for table in by_axis)
    for target, source in zip(gradients[:6], (grad_q, grad_k, grad_v, *tables), strict=True):
        if target is not None and source is not None:
            target.copy_(source)
