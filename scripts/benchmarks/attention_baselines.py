"""Other ways to compute windowed attention. Whatever depends on coordinates alone is prepared outside the timing."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from stratformer.ops import AttentionPattern, RelativePosition
from stratformer.ops.attention.backends.problem import position_bins
from stratformer.structures.pattern import rows_at

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def edge_list(pattern: AttentionPattern, position: RelativePosition, use_scatter: bool) -> Attend:
    """One row per pair, with the tables; reductions by torch-scatter or by plain torch."""
    query, key = pattern.pairs()
    assert position.query_table is not None
    xyz = position.query_xyz[query], position.key_xyz[key]
    bins = position_bins(*xyz, position.offset, 1 / position.step, len(position.query_table)).T.contiguous()

    def encoding(table: Tensor | None) -> Tensor:
        assert table is not None
        x, y, z = (table[..., axis].contiguous().index_select(0, bins[axis]) for axis in range(3))
        return x.add_(y).add_(z)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q_rows, k_rows = (q * q.shape[2] ** -0.5).index_select(0, query), k.index_select(0, key)
        logits = (q_rows * encoding(position.query_table).add_(k_rows)).sum(-1)
        logits = logits + (k_rows * encoding(position.key_table)).sum(-1)
        values = encoding(position.value_table).add_(v.index_select(0, key))
        if use_scatter:
            import torch_scatter

            weights = torch_scatter.scatter_softmax(logits, query, dim=0, dim_size=len(q))
            return torch_scatter.scatter_sum(weights[..., None] * values, query, dim=0, dim_size=len(q))
        zeros = logits.new_zeros(q.shape[:2])
        largest = zeros.scatter_reduce(0, query[:, None].expand_as(logits), logits.detach(), "amax", include_self=False)
        weights = (logits - largest.index_select(0, query)).exp()
        weights = weights / zeros.index_add(0, query, weights).index_select(0, query)
        return torch.zeros_like(q).index_add_(0, query, weights[..., None] * values)

    return attend


def padded_sdpa(pattern: AttentionPattern) -> Attend:
    """Groups gathered and padded to the largest, with a key mask and no tables."""
    padded = _PaddedGroups(pattern)
    mask = padded.real_keys[:, None, None]

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = padded.pad(q, k, v)
        return padded.unpad(F.scaled_dot_product_attention(q, k, v, mask))

    return attend


def flex_attention(pattern: AttentionPattern) -> Attend:
    """Compiled FlexAttention over the query and key lists laid end to end, with a block mask and no tables."""
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    query_group, key_group = (
        torch.repeat_interleave(offsets.diff()) for offsets in (pattern.query_offsets, pattern.key_offsets)
    )
    queries = rows_at(pattern.query_index, torch.arange(len(query_group), device=pattern.device))
    keys = rows_at(pattern.key_index, torch.arange(len(key_group), device=pattern.device))

    # The blocks that matter follow from the offsets; create_block_mask would test every query against every key.
    block = 128
    starts = torch.arange(0, len(queries), block, device=pattern.device)
    first = pattern.key_offsets[query_group[starts]] // block
    last = (pattern.key_offsets[query_group[(starts + block - 1).clamp(max=len(queries) - 1)] + 1] - 1) // block
    key_blocks = -(-len(keys) // block)
    listed = (first[:, None] + torch.arange(key_blocks, device=pattern.device)) % key_blocks
    query_group, key_group = F.pad(query_group, (0, block), value=-1), F.pad(key_group, (0, block), value=-2)
    mask = BlockMask.from_kv_blocks(
        (last - first + 1).int()[None, None],
        listed.int()[None, None],
        BLOCK_SIZE=block,
        mask_mod=lambda batch, head, i, j: query_group[i] == key_group[j],
        seq_lengths=(len(queries), len(keys)),
    )
    compiled, restore = torch.compile(flex_attention, dynamic=False), queries.argsort()

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (x.index_select(0, rows).transpose(0, 1)[None] for x, rows in ((q, queries), (k, keys), (v, keys)))
        return compiled(q, k, v, block_mask=mask)[0].transpose(0, 1).index_select(0, restore)

    return attend


class _PaddedGroups:
    def __init__(self, pattern: AttentionPattern) -> None:
        self.queries, real_queries = _padded_rows(pattern.query_offsets, pattern.query_index)
        self.keys, self.real_keys = _padded_rows(pattern.key_offsets, pattern.key_index)
        self.restore = real_queries.flatten().nonzero()[:, 0][self.queries[real_queries].argsort()]

    def pad(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        sources = (q, self.queries), (k, self.keys), (v, self.keys)
        return [x.index_select(0, rows.flatten()).unflatten(0, rows.shape).transpose(1, 2) for x, rows in sources]

    def unpad(self, out: Tensor) -> Tensor:
        return out.transpose(1, 2).flatten(0, 1).index_select(0, self.restore)


def _padded_rows(offsets: Tensor, index: Tensor | None) -> tuple[Tensor, Tensor]:
    slots = offsets[:-1, None] + torch.arange(int(offsets.diff().max()), device=offsets.device)
    return rows_at(index, slots.minimum(offsets[1:, None] - 1)), slots < offsets[1:, None]
