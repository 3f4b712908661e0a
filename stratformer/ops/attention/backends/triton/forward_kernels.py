"""The forward kernels: an online softmax over each work item's keys, then a merge of items that share queries."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from stratformer.ops.attention.backends.triton.tiles import dropout_factors, item_and_head, mix, open_queries, open_tile


@triton.jit
def empty_softmax(c):
    """Each query's largest logit, sum of weights and weighted sum of values, before its first key."""
    peak = tl.full((c.BQ,), -float("inf"), tl.float32)
    return peak, tl.full((c.BQ,), 0.0, tl.float32), tl.full((c.BQ, c.BDV), 0.0, tl.float32)


@triton.jit
def finite_or_zero(peak):
    """A row's largest logit as the base of its exponentials; it is -inf while the row has seen no key."""
    return tl.where(peak == -float("inf"), 0.0, peak)


@triton.jit
def store_result(a, c, out, lse, queries, head, peak, total, weighted):
    channel = tl.arange(0, c.BDV)[None, :]
    slots = queries.rows * a.num_heads + head
    total = tl.where(total == 0, 1.0, total)
    result = (weighted / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + slots[:, None] * c.DV + channel, result, mask=queries.live[:, None] & (channel < c.DV))
    tl.store(lse + slots, peak + tl.log(total), mask=queries.live)


@triton.jit
def partial_addresses(a, c, partials, slot, head):
    """Where one span of a split group keeps its largest logits, its sums of weights and its weighted values."""
    rows = (slot * a.num_heads + head) * c.BQ + tl.arange(0, c.BQ)
    weighted = partials.weighted + rows[:, None] * c.BDV + tl.arange(0, c.BDV)[None, :]
    return partials.peak + rows, partials.total + rows, weighted


@triton.jit
def forward_kernel(a, c, work, partials, out, lse):
    """One program per work item and head."""
    item, head = item_and_head(work)
    if item < tl.load(work.used):
        queries = open_queries(a, c, work, item, head)
        peak, total, weighted = empty_softmax(c)
        start = queries.begin
        while start < queries.end:
            tile = open_tile(a, c, queries, start, head)
            new_peak = tl.maximum(peak, tl.max(tile.logits, 1))
            base = finite_or_zero(new_peak)
            decay = tl.exp(peak - base)
            weights = tl.exp(tile.logits - base[:, None])
            total = total * decay + tl.sum(weights, 1)
            if a.seed is not None:
                weights *= dropout_factors(a, tile.pairs, head)
            weighted = weighted * decay[:, None] + mix(weights, tile.pair_values, c)
            peak = new_peak
            start += c.BK

        if queries.key_count <= tl.load(work.span):
            store_result(a, c, out, lse, queries, head, peak, total, weighted)
        else:
            slot = tl.load(partials.starts + queries.group) + item - tl.load(work.starts + queries.group)
            peak_at, total_at, weighted_at = partial_addresses(a, c, partials, slot, head)
            tl.store(peak_at, peak)
            tl.store(total_at, total)
            tl.store(weighted_at, weighted)


@triton.jit
def merge_kernel(a, c, work, partials, out, lse):
    """`work` lists the items of split groups only. A tile's first span folds in the others, in order."""
    slot, head = item_and_head(work)
    if slot < tl.load(work.used):
        queries = open_queries(a, c, work, slot, head)
        if queries.begin == 0:
            peak, total, weighted = empty_softmax(c)
            start = queries.begin
            while start < queries.key_count:
                peak_at, total_at, weighted_at = partial_addresses(a, c, partials, slot, head)
                span_peak = tl.load(peak_at)
                new_peak = tl.maximum(peak, span_peak)
                base = finite_or_zero(new_peak)
                decay = tl.exp(peak - base)
                share = tl.exp(span_peak - base)
                total = total * decay + tl.load(total_at) * share
                weighted = weighted * decay[:, None] + tl.load(weighted_at) * share[:, None]
                peak = new_peak
                start += tl.load(work.span)
                slot += 1
            store_result(a, c, out, lse, queries, head, peak, total, weighted)
