"""The unfused steps in plain torch, a bounded run of pairs at a time. Results have the sum dtype."""

from collections.abc import Iterator

import torch
from torch import Tensor

from stratformer.ops.attention.backends.problem import Groups, sum_dtype
from stratformer.ops.attention.backends.reference import TORCH_REDUCERS, finite_shift, pair_runs
from stratformer.structures.pattern import locate_pairs, pair_offsets, rows_at


def _runs(groups: Groups, width: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Runs of pairs, with their query rows and key rows."""
    starts = pair_offsets(groups.query_offsets, groups.key_offsets)
    for run in pair_runs(groups.num_pairs, width):
        pair = torch.arange(run.start, run.stop, device=starts.device)
        _, query_slot, key_slot = locate_pairs(pair, starts, groups.query_offsets, groups.key_offsets)
        yield run, rows_at(groups.query_index, query_slot), rows_at(groups.key_index, key_slot)


def scores(q: Tensor, k: Tensor, groups: Groups) -> Tensor:
    out = q.new_empty((groups.num_pairs, q.shape[1]), dtype=sum_dtype(q.dtype))
    for run, query, key in _runs(groups, q.shape[1] * q.shape[2]):
        out[run] = (q[query].to(out.dtype) * k[key]).sum(-1)
    return out


def softmax(scores: Tensor, groups: Groups) -> Tensor:
    out = scores.to(sum_dtype(scores.dtype), memory_format=torch.contiguous_format, copy=True)
    heads = out.shape[1]
    largest = out.new_full((groups.num_queries, heads), -torch.inf)
    for run, query, _ in _runs(groups, heads):
        TORCH_REDUCERS.maximum(largest, query, out[run])
    shift, total = finite_shift(largest), torch.zeros_like(largest)
    for run, query, _ in _runs(groups, heads):
        total.index_add_(0, query, out[run].sub_(shift[query]).exp_())
    for run, query, _ in _runs(groups, heads):
        out[run] /= total[query].clamp_min(1.0)  # The largest term is 1, so this changes only a total of 0.
    return out


def aggregate(weights: Tensor, rows: Tensor, to_keys: bool, groups: Groups) -> Tensor:
    size = groups.num_keys if to_keys else groups.num_queries
    out = rows.new_zeros((size, *rows.shape[1:]), dtype=sum_dtype(rows.dtype))
    for run, query, key in _runs(groups, rows.shape[1] * rows.shape[2]):
        source, target = (query, key) if to_keys else (key, query)
        out.index_add_(0, target, weights[run, :, None].to(out.dtype) * rows[source])
    return out
