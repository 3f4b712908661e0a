"""Sparse attention over groups of queries that share their keys."""

from dataclasses import replace
from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.nn.functional import pad

from stratformer.ops.attention import checks
from stratformer.ops.attention.backends.problem import sum_dtype
from stratformer.ops.attention.masks import as_bool
from stratformer.ops.attention.op import attention
from stratformer.structures.checks import check_same_device
from stratformer.structures.pattern import AttentionPattern
from stratformer.structures.position import RelativePosition


@overload
def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: AttentionPattern,
    position: RelativePosition | None = ...,
    *,
    return_lse: Literal[False] = ...,
    **options: Any,
) -> Tensor: ...


@overload
def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: AttentionPattern,
    position: RelativePosition | None = ...,
    *,
    return_lse: Literal[True],
    **options: Any,
) -> tuple[Tensor, Tensor]: ...


def sparse_attention(  # type: ignore[misc]
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: AttentionPattern,
    position: RelativePosition | None = None,
    *,
    scale: float | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    dropout: float = 0.0,
    return_lse: bool = False,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """Softmax attention over the pairs of `pattern`, without storing anything of size pairs x channels.

    Args:
        q: [Nq, H, D].
        k: [Nk, H, D].
        v: [Nk, H, Dv].
        pattern: who attends to whom.
        position: relative position tables.
        scale: the factor on q . k and q . Tq; D ** -0.5 by default.
        mask: [pairs] or [pairs, H] in the order of `pattern.pairs()`. Nonzero means attend.
        bias: [pairs] or [pairs, H], added to the logits; it gets a gradient.
        causal: hide later keys, with each group's last query aligned to its last key, or by the pattern's ranks.
        dropout: the probability of dropping a weight after the softmax. It applies whenever it is above 0.
        return_lse: also return the log-sum-exp of the logits, [Nq, H] in float32 (float64 for float64 inputs).
        backend: "auto", or one of "cpu", "triton", "scatter" and "reference", which then runs or raises.

    Returns:
        [Nq, H, Dv]. A query with no visible key gives zeros, and a log-sum-exp of -inf.
    """
    if isinstance(position, RelativePosition) and position.bias_table is not None:
        checks.check_queries_and_keys(q, k, pattern)
        checks.check_position(position, q, v)
        scale = checks.scale_or_default(scale, q)
        q, k, position = pad(q, (0, 1)), pad(k, (0, 1), value=1.0), _bias_as_channel(position, position.bias_table, q)
    options = _options(q, k, v, pattern, position, scale, mask, bias, causal, dropout)
    dtype = checks.common_dtype(q=q, k=k, v=v)
    out, lse = attention(backend, q.to(dtype), k.to(dtype), v.to(dtype), *options)
    return (out, lse) if return_lse else out


def packed_attention(
    qkv: Tensor,
    pattern: AttentionPattern,
    position: RelativePosition | None = None,
    *,
    scale: float | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    dropout: float = 0.0,
    backend: str = "auto",
) -> Tensor:
    """`sparse_attention` on the three slices of qkv [N, 3, H, D], whose gradient is then written in one piece."""
    checks.check_tensor("qkv", qkv, "N", 3, "H", "D")
    if position is not None and position.bias_table is not None:
        q, k, v = qkv.unbind(1)
        return sparse_attention(
            q,
            k,
            v,
            pattern,
            position,
            scale=scale,
            mask=mask,
            bias=bias,
            causal=causal,
            dropout=dropout,
            backend=backend,
        )
    q, k, v = qkv.detach().unbind(1)
    options = _options(q, k, v, pattern, position, scale, mask, bias, causal, dropout)
    return attention(backend, qkv, None, None, *options)[0]


def _bias_as_channel(position: RelativePosition, table: Tensor, q: Tensor) -> RelativePosition:
    """The bias table as one more channel of the key table, for keys that hold 1 there and queries that hold 0."""
    query_table, key_table = (
        None if other is None else pad(other, (0, 0, 0, 1)) for other in (position.query_table, position.key_table)
    )
    channel = pad(table[:, :, None], (0, 0, q.shape[2], 0))
    key_table = channel if key_table is None else key_table + channel
    return replace(position, query_table=query_table, key_table=key_table, bias_table=None)


def _options(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: AttentionPattern,
    position: RelativePosition | None,
    scale: float | None,
    mask: Tensor | None,
    bias: Tensor | None,
    causal: bool,
    dropout: float,
) -> tuple[Any, ...]:
    """Check a call and return the fields of its `Problem` that follow q, k and v."""
    checks.check_queries_and_keys(q, k, pattern)
    checks.check_tensor("v", v, k.shape[0], q.shape[1], "Dv")
    check_same_device(q=q, v=v)
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be between 0 and 1, got {dropout}")
    heads, dtype = q.shape[1], sum_dtype(q.dtype)

    tables: list[Tensor | None] = [None, None, None]
    xyz: list[Tensor | None] = [None, None]
    offset, inverse_step = 0.0, 1.0
    if position is not None:
        checks.check_position(position, q, v)
        tables = [_dense(table, dtype) for table in (position.query_table, position.key_table, position.value_table)]
        if any(table is not None for table in tables):
            xyz = [_dense(points.detach(), torch.float32) for points in (position.query_xyz, position.key_xyz)]
            offset, inverse_step = float(position.offset), 1 / float(position.step)

    if bias is not None:
        bias = checks.per_pair("bias", bias, pattern, heads, floating=True)
    if mask is not None:
        mask = as_bool(checks.per_pair("mask", mask, pattern, heads, floating=False))
    ranks = checks.ranks(pattern) if causal else (None, None)
    return (
        *tables,
        _dense(bias, dtype),
        _dense(mask, torch.bool),
        *checks.integer_lists(pattern),
        *(_dense(rank, torch.int64) for rank in ranks),
        *xyz,
        torch.randint(1 << 62, (1,), device=q.device) if dropout > 0 else None,
        checks.scale_or_default(scale, q),
        offset,
        inverse_step,
        bool(causal),
        float(dropout),
    )


def _dense(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype).contiguous()
