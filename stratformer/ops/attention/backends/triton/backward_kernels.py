"""The backward kernels, which recompute each tile's weights from the saved log-sum-exp."""

# mypy: allow-untyped-defs

from typing import NamedTuple

import triton
import triton.language as tl

from stratformer.ops.attention.backends.triton.tiles import (
    dropout_factors,
    inner,
    item_and_head,
    load_rows,
    mix,
    open_queries,
    open_tile,
    spread,
)

# Fixed-point sums count in this fraction of their largest term, which leaves room for 2**31 terms in 64 bits.
FIXED_POINT_UNITS = tl.constexpr(2.0**31)
SMALLEST_SCALE = tl.constexpr(1e-30)


class Upstream(NamedTuple):
    """What the backward pass knows of a tile's queries."""

    grad_out: tl.tensor  # [BQ, Dv]
    lse: tl.tensor  # [BQ], 0 for a query that sees no key
    mean_grad: tl.tensor  # [BQ] weighted mean of the weights' gradients, less the gradient of the log-sum-exp


@triton.jit
def open_upstream(a, c, saved, queries, head):
    grad_out = load_rows(saved.grad_out, queries.rows, queries.live, head, c.DV, c.BDV)
    out = load_rows(saved.out, queries.rows, queries.live, head, c.DV, c.BDV)
    slots = queries.rows * a.num_heads + head
    lse = tl.load(saved.lse + slots, mask=queries.live, other=0.0)
    mean_grad = tl.sum(grad_out.to(tl.float32) * out.to(tl.float32), 1)
    if saved.grad_lse is not None:
        mean_grad -= tl.load(saved.grad_lse + slots, mask=queries.live, other=0.0)
    blind = lse == -float("inf")
    return Upstream(grad_out, tl.where(blind, 0.0, lse), tl.where(blind, 0.0, mean_grad))


@triton.jit
def weights_and_logit_grads(a, c, upstream, tile, head):
    """[BQ, BK] weights after dropout, and gradients of the logits."""
    # Another kernel may round a huge logit differently from the forward one; a weight still cannot exceed 1.
    exponent = tile.logits - upstream.lse[:, None]
    weights = tl.exp(tl.where(exponent > 0, 0.0, exponent))
    kept = weights
    if a.seed is not None:
        kept = weights * dropout_factors(a, tile.pairs, head)
    logit_grads = kept * inner(upstream.grad_out, tile.pair_values, c) - weights * upstream.mean_grad[:, None]
    return tl.where(tile.visible, kept, 0.0), tl.where(tile.visible, logit_grads, 0.0)


@triton.jit
def add_rows(target, slots, live, terms, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Add rows to a sum that other programs add to as well.

    Float atomics depend on the order of arrival. For a repeatable result the kernel runs twice: first to find each
    element's largest term, then to add the terms as integer fractions of it. Both operations are associative.
    """
    channel = tl.arange(0, BLOCK)[None, :]
    offsets = slots[:, None] * WIDTH + channel
    mask = live[:, None] & (channel < WIDTH)
    if target.largest is None:
        tl.atomic_add(target.total + offsets, terms, mask=mask, sem="relaxed")
    elif target.total is None:
        magnitude = terms.to(tl.int32, bitcast=True) & 0x7FFFFFFF  # ordered like |terms|, with NaN on top
        tl.atomic_max(target.largest + offsets, magnitude, mask=mask, sem="relaxed")
    else:
        largest = tl.load(target.largest + offsets, mask=mask, other=0).to(tl.float32, bitcast=True)
        units = terms / tl.maximum(largest, SMALLEST_SCALE) * FIXED_POINT_UNITS
        tl.atomic_add(target.total + offsets, units.to(tl.int64), mask=mask, sem="relaxed")


@triton.jit
def backward_kernel(a, c, work, saved, grad_q, grad_k, grad_v, grad_bias):
    """Gradients of q, k, v and the bias: one program per work item and head."""
    item, head = item_and_head(work)
    if item < tl.load(work.used):
        queries = open_queries(a, c, work, item, head)
        upstream = open_upstream(a, c, saved, queries, head)
        q_terms = tl.full((c.BQ, c.BD), 0.0, tl.float32)
        start = queries.begin
        while start < queries.end:
            tile = open_tile(a, c, queries, start, head)
            weights, logit_grads = weights_and_logit_grads(a, c, upstream, tile, head)
            q_terms += mix(logit_grads, tile.pair_keys, c)
            k_terms = spread(logit_grads, queries.q, c) * a.scale
            if a.key_table is not None:
                k_terms += tl.sum(logit_grads[:, :, None] * tile.key_table_rows, 0)
            slots = tile.rows * a.num_heads + head
            add_rows(grad_k, slots, tile.live, k_terms, c.D, c.BD)
            add_rows(grad_v, slots, tile.live, spread(weights, upstream.grad_out, c), c.DV, c.BDV)
            if grad_bias is not None:
                tl.store(grad_bias + tile.pairs * a.num_heads + head, logit_grads, mask=tile.visible)
            start += c.BK
        add_rows(grad_q, queries.rows * a.num_heads + head, queries.live, q_terms * a.scale, c.D, c.BD)
