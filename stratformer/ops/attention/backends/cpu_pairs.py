"""The unfused steps on the compiled kernels. Results are float32."""

import torch
from torch import Tensor

from stratformer.ops import native
from stratformer.ops.attention.backends import _cpu_structs as c
from stratformer.ops.attention.backends.problem import Groups


def scores(q: Tensor, k: Tensor, groups: Groups) -> Tensor:
    q, k = c.readable(q), c.readable(k)
    out = q.new_empty((groups.num_pairs, q.shape[1]))
    native.call("sf_pair_scores", c.pattern(groups, q.shape[1]), c.rows(q), c.rows(k), out, torch.get_num_threads())
    return out


def softmax(scores: Tensor, groups: Groups) -> Tensor:
    scores = scores.float().contiguous()
    out = torch.empty_like(scores)
    native.call("sf_pair_softmax", c.pattern(groups, scores.shape[1]), scores, out, torch.get_num_threads())
    return out


def aggregate(weights: Tensor, rows: Tensor, to_keys: bool, groups: Groups) -> Tensor:
    weights, rows = weights.float().contiguous(), c.readable(rows)
    out = rows.new_empty((groups.num_keys if to_keys else groups.num_queries, *rows.shape[1:]))
    pattern = c.pattern(groups, rows.shape[1])
    native.call("sf_pair_aggregate", pattern, weights, c.rows(rows), c.rows(out), to_keys, torch.get_num_threads())
    return out
