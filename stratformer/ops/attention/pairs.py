"""The steps of attention one by one, for logic of your own between them.

    weights = pair_softmax(pair_scores(q, k, pattern, scale=D**-0.5), pattern)
    pair_aggregate(weights, v, pattern)  # equals sparse_attention(q, k, v, pattern)

Per-pair tensors are [pairs, H] in the order of `pattern.pairs()`. Nothing of size pairs x channels is stored.
`backend` is "auto", "cpu" (compiled) or "reference" (plain torch, on any device).
"""

from torch import Tensor

from stratformer.ops.attention import checks, pair_ops
from stratformer.structures.checks import check_same_device
from stratformer.structures.pattern import AttentionPattern


def pair_scores(
    q: Tensor, k: Tensor, pattern: AttentionPattern, *, scale: float = 1.0, backend: str = "auto"
) -> Tensor:
    """`scale * q_i . k_j` for each pair and head: q [Nq, H, D] and k [Nk, H, D] give [pairs, H]."""
    checks.check_queries_and_keys(q, k, pattern)
    dtype = checks.common_dtype(q=q, k=k)
    scores = pair_ops.scores(q.to(dtype), k.to(dtype), *_groups(pattern, backend))
    return pattern._to_caller_order(scores if scale == 1 else scores * scale)


def pair_softmax(scores: Tensor, pattern: AttentionPattern, *, backend: str = "auto") -> Tensor:
    """The softmax of scores [pairs, H] over each query's pairs. -inf hides a pair; if all are hidden, all get 0."""
    _check_pair_values("scores", scores, pattern, "H")
    weights = pair_ops.softmax(pattern._to_group_order(scores), *_groups(pattern, backend))
    return pattern._to_caller_order(weights)


def pair_aggregate(weights: Tensor, v: Tensor, pattern: AttentionPattern, *, backend: str = "auto") -> Tensor:
    """Each query's sum of `weight * v_j`: weights [pairs, H] and v [Nk, H, Dv] give [Nq, H, Dv]."""
    checks.check_tensor("v", v, "Nk", "H", "Dv")
    _check_pair_values("weights", weights, pattern, v.shape[1])
    checks.check_rows("v", v, pattern.num_keys, "keys")
    check_same_device(weights=weights, v=v)
    dtype = checks.common_dtype(weights=weights, v=v)
    return pair_ops.aggregate(
        pattern._to_group_order(weights.to(dtype)), v.to(dtype), False, *_groups(pattern, backend)
    )


def _check_pair_values(name: str, values: Tensor, pattern: AttentionPattern, heads: int | str) -> None:
    checks.check_pattern(pattern)
    checks.check_tensor(name, values, pattern.num_pairs, heads)
    check_same_device(pattern=pattern.query_offsets, **{name: values})


def _groups(pattern: AttentionPattern, backend: str) -> tuple[Tensor | int | str | None, ...]:
    if backend not in ("auto", "cpu", "reference"):
        raise ValueError(f"the unfused steps have the backends 'auto', 'cpu' and 'reference', not {backend!r}")
    return (*checks.integer_lists(pattern), pattern.num_queries, pattern.num_keys, pattern.num_pairs, backend)
