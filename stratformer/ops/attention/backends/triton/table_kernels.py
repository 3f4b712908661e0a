"""Gradients of the position tables, on the matrix units and without atomics.

Each pair adds one row to one bin per axis, which is a product with a one-hot [bins, pairs] matrix. A program owns `BL`
bins of one head, walks its share of the work items with the sums in registers, and stores them once.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from stratformer.ops.attention.backends.triton.backward_kernels import open_upstream, weights_and_logit_grads
from stratformer.ops.attention.backends.triton.tiles import open_queries, open_tile, position_bins


@triton.jit
def one_hot(a, c, queries, tile, wanted, axis):
    """[BL, BQ * BK] whether a pair lies in a bin."""
    bins = tl.reshape(position_bins(a, queries, tile.rows, tile.live, axis), c.BQ * c.BK)
    return tl.where(wanted[:, None] == bins[None, :], 1.0, 0.0).to(c.PART_TYPE)


@triton.jit
def select(c, selector, high, middle, low):
    """Matrix units truncate when they add, so each tile starts from zero rather than from the running sum."""
    total = tl.dot(selector, high, input_precision="ieee")
    if c.PARTS > 1:
        total = tl.dot(selector, middle, total, input_precision="ieee")
    if c.PARTS > 2:
        total = tl.dot(selector, low, total, input_precision="ieee")
    return total


@triton.jit
def split_off(c, terms):
    """The leading bfloat16 part of float32 terms, and the rest."""
    part = terms.to(tl.bfloat16)
    return part.to(c.PART_TYPE), terms - part.to(tl.float32)


@triton.jit
def add_by_bin(c, sums, selectors, terms, BLOCK: tl.constexpr):
    """Add [BQ, BK, BLOCK] terms to the sums of the three axes.

    A float32 is the sum of three bfloat16 parts, and multiplying those by 0 or 1 is exact.
    """
    high, rest = split_off(c, tl.reshape(terms, c.BQ * c.BK, BLOCK))
    middle, rest = split_off(c, rest)
    low, rest = split_off(c, rest)
    return (
        sums[0] + select(c, selectors[0], high, middle, low),
        sums[1] + select(c, selectors[1], high, middle, low),
        sums[2] + select(c, selectors[2], high, middle, low),
    )


@triton.jit
def no_sums(c, BLOCK: tl.constexpr):
    zeros = tl.full((c.BL, BLOCK), 0.0, tl.float32)
    return zeros, zeros, zeros


@triton.jit
def store_sums(a, table, first_row, wanted, sums, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    channel = tl.arange(0, BLOCK)[None, :]
    mask = (wanted[:, None] < a.num_bins) & (channel < WIDTH)
    for axis in tl.static_range(3):
        rows = first_row + axis * a.num_bins + wanted
        tl.store(table + rows[:, None] * WIDTH + channel, sums[axis], mask=mask)


@triton.jit
def table_kernel(a, c, work, saved, grad_query_table, grad_key_table, grad_value_table):
    """The grid is (heads, blocks of bins, shares), and each output is [shares, H, 3, L, D]."""
    head = tl.program_id(0).to(tl.int64)
    wanted = tl.program_id(1) * c.BL + tl.arange(0, c.BL)
    share = tl.program_id(2).to(tl.int64)
    query_sums = no_sums(c, c.BD)
    key_sums = no_sums(c, c.BD)
    value_sums = no_sums(c, c.BDV)

    item = share
    while item < tl.load(work.used):
        queries = open_queries(a, c, work, item, head)
        upstream = open_upstream(a, c, saved, queries, head)
        start = queries.begin
        while start < queries.end:
            tile = open_tile(a, c, queries, start, head)
            weights, logit_grads = weights_and_logit_grads(a, c, upstream, tile, head)
            selectors = (
                one_hot(a, c, queries, tile, wanted, 0),
                one_hot(a, c, queries, tile, wanted, 1),
                one_hot(a, c, queries, tile, wanted, 2),
            )
            if grad_query_table is not None:
                terms = (logit_grads * a.scale)[:, :, None] * queries.q.to(tl.float32)[:, None, :]
                query_sums = add_by_bin(c, query_sums, selectors, terms, c.BD)
            if grad_key_table is not None:
                terms = logit_grads[:, :, None] * tile.k.to(tl.float32)[None, :, :]
                key_sums = add_by_bin(c, key_sums, selectors, terms, c.BD)
            if grad_value_table is not None:
                value_terms = weights[:, :, None] * upstream.grad_out.to(tl.float32)[:, None, :]
                value_sums = add_by_bin(c, value_sums, selectors, value_terms, c.BDV)
            start += c.BK
        item += tl.num_programs(2)

    first_row = (share * a.num_heads + head) * 3 * a.num_bins
    if grad_query_table is not None:
        store_sums(a, grad_query_table, first_row, wanted, query_sums, c.D, c.BD)
    if grad_key_table is not None:
        store_sums(a, grad_key_table, first_row, wanted, key_sums, c.D, c.BD)
    if grad_value_table is not None:
        store_sums(a, grad_value_table, first_row, wanted, value_sums, c.DV, c.BDV)
