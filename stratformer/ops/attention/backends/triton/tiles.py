"""Device code that all kernels share: finding a tile, loading it, and its logits.

A tile is `BQ` queries of one group against `BK` of its keys, for one head. A *matrix* tile multiplies with `tl.dot`.
A *vector* tile forms [BQ, BK, D] products, so that each pair can add its own rows of the position tables and so that
`BQ` can be as small as 1. Rows and pairs are numbered in 64 bits.
"""

# mypy: allow-untyped-defs

from typing import NamedTuple

import triton
import triton.language as tl

# Triton reads TRITON_INTERPRET while it is imported, so the variable's present value says nothing.
INTERPRETED = not isinstance(tl.sum, triton.JITFunction)


class Queries(NamedTuple):
    """The queries of a work item, and the span of their group's keys that the item covers."""

    group: tl.tensor
    rows: tl.tensor  # [BQ] rows of q
    live: tl.tensor  # [BQ] False past the group's end
    place: tl.tensor  # [BQ] position within the group
    q: tl.tensor  # [BQ, D]
    key_base: tl.tensor  # where the group's keys start in the pattern
    key_count: tl.tensor
    causal_shift: tl.tensor  # the group's keys minus its queries
    pair_base: tl.tensor
    begin: tl.tensor  # the item's keys are begin..end of the group's
    end: tl.tensor


class Tile(NamedTuple):
    """One block of keys against the queries. Keys and values of pairs include table rows in a vector tile."""

    rows: tl.tensor  # [BK] rows of k and v
    live: tl.tensor  # [BK]
    k: tl.tensor  # [BK, D]
    pair_keys: tl.tensor  # what q is multiplied with
    pair_values: tl.tensor
    key_table_rows: tl.tensor  # what k is multiplied with besides q
    pairs: tl.tensor  # [BQ, BK] index in the pattern's order of pairs
    visible: tl.tensor  # [BQ, BK]
    logits: tl.tensor  # [BQ, BK], -inf where not visible


@triton.jit
def item_and_head(work):
    """This program's work. Heads vary slowest, so that neighbouring programs share tables in the cache."""
    program = tl.program_id(0).to(tl.int64)
    return program % work.size, program // work.size


@triton.jit
def load_rows(source, rows, live, head, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """[rows, BLOCK] of one head of a strided [N, H, WIDTH] tensor, zero where there is nothing."""
    channel = tl.arange(0, BLOCK)[None, :]
    address = source.data + (rows[:, None] * source.row_stride + head * source.head_stride + channel)
    return tl.load(address, mask=live[:, None] & (channel < WIDTH), other=0.0)


@triton.jit
def open_queries(a, c, work, item, head):
    """Load the queries of a work item. A group's items are its query tiles times the spans of its keys."""
    group = tl.load(work.groups + item)
    query_base = tl.load(a.query_offsets + group)
    query_count = tl.load(a.query_offsets + group + 1) - query_base
    key_base = tl.load(a.key_offsets + group)
    key_count = tl.load(a.key_offsets + group + 1) - key_base
    span = tl.load(work.span)
    spans = (key_count + span - 1) // span
    local = item - tl.load(work.starts + group)

    first = (local // spans) * c.BQ
    place = first + tl.arange(0, c.BQ)
    live = place < query_count
    rows = query_base + place
    if a.query_index is not None:
        rows = tl.load(a.query_index + rows, mask=live, other=0)

    begin = (local % spans) * span
    end = tl.minimum(begin + span, key_count)
    shift = key_count - query_count
    if c.CAUSAL_BY_PLACE:
        end = tl.minimum(end, first + c.BQ + shift)
    pair_base = key_base
    if a.pair_offsets is not None:
        pair_base = tl.load(a.pair_offsets + group)
    q = load_rows(a.q, rows, live, head, c.D, c.BD)
    return Queries(group, rows, live, place, q, key_base, key_count, shift, pair_base, begin, end)


@triton.jit
def position_bins(a, queries, key_rows, key_live, axis):
    """[BQ, BK] bins along one axis. Sums come before the only product, so nothing can be fused into an FMA."""
    query_x = tl.load(a.query_xyz + queries.rows * 3 + axis, mask=queries.live, other=0.0)
    key_x = tl.load(a.key_xyz + key_rows * 3 + axis, mask=key_live, other=0.0)
    steps = ((query_x[:, None] - key_x[None, :]) + a.offset) * a.inverse_step
    # Truncation is the floor once negative values are gone. NaN fails the comparison and lands in bin 0.
    steps = tl.minimum(tl.where(steps > 0, steps, 0.0), 2.0**30)
    return tl.minimum(steps.to(tl.int32), a.num_bins - 1)


@triton.jit
def table_rows(table, first_row, bins, visible, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """[BQ, BK, BLOCK] rows of a packed [H, 3, L, WIDTH] table."""
    channel = tl.arange(0, BLOCK)[None, None, :]
    address = table + first_row * WIDTH + (bins[:, :, None] * WIDTH + channel)
    return tl.load(address, mask=visible[:, :, None] & (channel < WIDTH), other=0.0)


@triton.jit
def inner(x, keyed, c):
    """[BQ, BK] products of per-query rows with a tile's keys or values."""
    if c.MATRIX:
        result = tl.dot(x, tl.trans(keyed), input_precision=c.PRECISION)
    else:
        result = tl.sum(x.to(tl.float32)[:, None, :] * keyed, 2)
    return result


@triton.jit
def mix(weights, keyed, c):
    """[BQ, D] weighted sums of a tile's keys or values."""
    if c.MATRIX:
        result = tl.dot(weights.to(keyed.dtype), keyed, input_precision=c.PRECISION)
    else:
        result = tl.sum(weights[:, :, None] * keyed, 1)
    return result


@triton.jit
def spread(weights, x, c):
    """The transpose of `weights` times the rows `x`."""
    if c.MATRIX:
        result = tl.dot(tl.trans(weights.to(x.dtype)), x, input_precision=c.PRECISION)
    else:
        # Summing over axis 1 of the transpose would be rewritten by the compiler into a TF32 product.
        result = tl.sum(weights[:, :, None] * x.to(tl.float32)[:, None, :], 0)
    return result


@triton.jit
def visible_pairs(a, c, queries, rows, live, place, pairs, head):
    """[BQ, BK] pairs that exist and that neither the mask nor the causal rule hides."""
    visible = queries.live[:, None] & live[None, :]
    if c.CAUSAL_BY_PLACE:
        visible = visible & (place[None, :] <= queries.place[:, None] + queries.causal_shift)
    if a.query_rank is not None:
        query_rank = tl.load(a.query_rank + queries.rows, mask=queries.live, other=0)
        key_rank = tl.load(a.key_rank + rows, mask=live, other=0)
        visible = visible & (key_rank[None, :] <= query_rank[:, None])
    if a.mask is not None:
        address = a.mask.data + (pairs * a.mask.row_stride + head * a.mask.head_stride)
        visible = visible & (tl.load(address, mask=visible, other=0) != 0)
    return visible


@triton.jit
def open_tile(a, c, queries, start, head):
    """Load the keys from position `start` of the group and score them against the queries."""
    place = start + tl.arange(0, c.BK)
    live = place < queries.end
    rows = queries.key_base + place
    if a.key_index is not None:
        rows = tl.load(a.key_index + rows, mask=live, other=0)
    pairs = (queries.pair_base + queries.place * queries.key_count)[:, None] + place[None, :]
    visible = visible_pairs(a, c, queries, rows, live, place, pairs, head)

    k = load_rows(a.k, rows, live, head, c.D, c.BD)
    keys = k
    values = load_rows(a.v, rows, live, head, c.DV, c.BDV)
    key_table_rows = tl.full((1, 1, 1), 0.0, tl.float32)
    if not c.MATRIX:
        keys = keys.to(tl.float32)[None, :, :]
        values = values.to(tl.float32)[None, :, :]
    if a.query_xyz is not None:
        keys = tl.broadcast_to(keys, c.BQ, c.BK, c.BD)
        key_table_rows = tl.broadcast_to(key_table_rows, c.BQ, c.BK, c.BD)
        values = tl.broadcast_to(values, c.BQ, c.BK, c.BDV)
        # Not unrolled: with all nine rows of every pair in flight, registers run out.
        for axis in tl.range(3, num_stages=1, loop_unroll_factor=1):
            bins = position_bins(a, queries, rows, live, axis)
            first_row = (head * 3 + axis) * a.num_bins
            if a.query_table is not None:
                keys += table_rows(a.query_table, first_row, bins, visible, c.D, c.BD)
            if a.key_table is not None:
                key_table_rows += table_rows(a.key_table, first_row, bins, visible, c.D, c.BD)
            if a.value_table is not None:
                values += table_rows(a.value_table, first_row, bins, visible, c.DV, c.BDV)

    logits = inner(queries.q, keys, c) * a.scale
    if a.key_table is not None:
        logits += tl.sum(k.to(tl.float32)[None, :, :] * key_table_rows, 2)
    if a.bias is not None:
        address = a.bias.data + (pairs * a.bias.row_stride + head * a.bias.head_stride)
        logits += tl.load(address, mask=visible, other=0.0).to(tl.float32)
    logits = tl.where(visible, logits, -float("inf"))
    return Tile(rows, live, k, keys, values, key_table_rows, pairs, visible, logits)


@triton.jit
def scramble(bits):
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x846CA68B
    return bits ^ (bits >> 16)


@triton.jit
def dropout_factors(a, pairs, head):
    """[BQ, BK] 0 for a dropped pair and 1 / (1 - p) for a kept one, by the rule of `problem.dropout_hash`."""
    seed = tl.load(a.seed)
    stream = ((seed >> 32) + head * 0x85EBCA77).to(tl.uint32) + (pairs >> 32).to(tl.uint32) * 0x9E3779B1
    bits = scramble(scramble(pairs.to(tl.uint32) + seed.to(tl.uint32)) ^ scramble(stream))
    return tl.where((bits >> 8).to(tl.int32) >= a.drop_threshold, a.keep_scale, 0.0)
