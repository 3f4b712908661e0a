"""Hashing, sorting and chunking for LSH attention: from queries to the groups of `sparse_attention`.

Shapes: N tokens in B sets, H heads of D channels, R rounds. A *slot* is one token in one round of one head. Each
(head, set) has one *list* of slots, sorted by round, bucket and position, and cut into chunks.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.library import register_fake

from stratformer.ops.operators import operator
from stratformer.ops.scenes import scene_of_rows

LARGEST_AUTOMATIC_FACTOR = 128
_BUCKET_BITS = 32  # the low bits of a sort key; the round and the set lie above
MOST_BUCKETS = 2**_BUCKET_BITS - 1  # also the bucket of masked tokens, after all others


def automatic_factors(lengths: Tensor, chunk_len: int) -> Tensor:
    """Two factors [2, B] of each set's bucket count, about two buckets a chunk. A factor of 1 is unused."""
    count = (2 * (lengths // chunk_len).clamp(min=1)).clamp(max=LARGEST_AUTOMATIC_FACTOR**2)
    powers = 2 ** torch.arange(LARGEST_AUTOMATIC_FACTOR.bit_length(), device=lengths.device)
    first = powers[torch.searchsorted(powers**2, count)]
    single = count <= LARGEST_AUTOMATIC_FACTOR
    return torch.stack([torch.where(single, count, first), torch.where(single, 1, 2 * (count // (2 * first)))])


def hash_buckets(q: Tensor, rotations: Tensor, factors: Tensor) -> Tensor:
    """Buckets [H, R, N] of q [N, H, D], by rotations [F, H, R, D, columns] and each token's factors [F, N].

    A token with factor f reads the first f / 2 columns of its rotation.
    """
    buckets = q.new_zeros((q.shape[1], rotations.shape[2], len(q)), dtype=torch.int64)
    for rotation, factor in zip(rotations.flip(0), factors.flip(0), strict=True):
        unused = torch.arange(rotation.shape[-1], device=q.device) >= (factor // 2)[:, None]
        for head, head_buckets in enumerate(buckets):  # head by head, to keep the products small
            with torch.autocast(q.device.type, enabled=False):
                products = (q[:, head].float() @ rotation[head].float()).masked_fill_(unused, 0)
            column = products.abs().argmax(dim=-1, keepdim=True)
            digit = column + (products.gather(-1, column) < 0) * (factor // 2)[:, None]
            head_buckets.mul_(factor).add_(digit[..., 0])
    return buckets


# One op, so that a compiled network hashes exactly as an eager one does, and never specialises on a length.
@operator("lsh_chunks")
def lsh_chunks(
    q: Tensor,
    rotations: Tensor,
    offsets: Tensor,
    mask: Tensor,
    factors: list[int],
    chunk_len: int,
    before: int,
    after: int,
    causal: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """One group per chunk: (query offsets, query index, key index, mask of the pairs).

    Query rows are numbered as in [R, N, H] and key rows as in [N, H]. Every group lists (before + 1 + after) x
    chunk_len keys, so that all sizes are known beforehand. The mask hides keys past the end of a list, masked
    tokens, the query itself and, if `causal`, later tokens. Empty `factors` are chosen from each set's length.
    There must be at least one token.
    """
    (tokens, heads), rounds = q.shape[:2], rotations.shape[2]
    groups = _group_bound(tokens * heads * rounds, heads * (len(offsets) - 1), chunk_len)
    order = _sorted_slots(q, rotations, offsets, mask, factors, chunk_len)
    token = (order % tokens).flatten()
    head = torch.arange(heads, device=q.device).repeat_interleave(rounds * tokens)
    list_lengths = offsets.diff().repeat(heads) * rounds
    query_offsets, key_slots, in_list = _windows(list_lengths, groups, chunk_len, before, after)

    key_token = token[key_slots]
    group = scene_of_rows(query_offsets, len(token))
    visible = _visible(token.int(), key_token.int(), in_list & mask[key_token], group, causal)
    return query_offsets, order.flatten() * heads + head, (key_token * heads + head[key_slots]).flatten(), visible


@register_fake(lsh_chunks)
def _(q: Tensor, rotations: Tensor, offsets: Tensor, mask: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    _, chunk_len, before, after, _ = settings
    slots, window = q.shape[0] * q.shape[1] * rotations.shape[2], (before + 1 + after) * chunk_len
    groups = _group_bound(slots, q.shape[1] * (offsets.shape[0] - 1), chunk_len)
    index = offsets.new_empty
    return index(groups + 1), index(slots), index(groups * window), mask.new_empty(slots * window)


def _group_bound(slots: int, lists: int, chunk_len: int) -> int:
    """At least the number of chunks, as each list may end in a short one; never 1, which tracing treats apart."""
    return slots // chunk_len + lists + 2


def _sorted_slots(
    q: Tensor, rotations: Tensor, offsets: Tensor, mask: Tensor, factors: list[int], chunk_len: int
) -> Tensor:
    """For each head, its slots [H, R x N] by set, round, bucket and position, each given as round x N + token."""
    sets, rounds = scene_of_rows(offsets, len(q)), rotations.shape[2]
    if factors:
        token_factors = offsets.new_tensor(factors)[:, None].expand(-1, len(q))
    else:
        token_factors = automatic_factors(offsets.diff(), chunk_len)[:, sets]
        most_buckets = 2 * max(len(q) // chunk_len, 1)
        if most_buckets <= LARGEST_AUTOMATIC_FACTOR:  # no set can need the rest of the rotations
            rotations, token_factors = rotations[:1, ..., : most_buckets // 2], token_factors[:1]
    buckets = hash_buckets(q, rotations, token_factors).masked_fill_(~mask, MOST_BUCKETS)
    set_and_round = sets * rounds + torch.arange(rounds, device=q.device)[:, None]
    return torch.argsort(((set_and_round << _BUCKET_BITS) + buckets).flatten(1), stable=True)


def _windows(lengths: Tensor, groups: int, chunk_len: int, before: int, after: int) -> tuple[Tensor, Tensor, Tensor]:
    """Cut lists of these lengths into chunks: (first slots [groups + 1], key slots [groups, W], which are real).

    Neighbouring chunks wrap around within their list. Groups past the last chunk have no slot.
    """
    device = lengths.device
    slot_offsets = F.pad(lengths.cumsum(0), (1, 0))
    chunks = (lengths + chunk_len - 1) // chunk_len
    chunk_offsets = F.pad(chunks.cumsum(0), (1, 0))
    owner = scene_of_rows(chunk_offsets, groups + 1).clamp(max=len(lengths) - 1)
    chunk = torch.arange(groups + 1, device=device) - chunk_offsets[owner]
    start, end = slot_offsets[owner], slot_offsets[owner + 1]

    seen = (chunk[:, None] + torch.arange(-before, after + 1, device=device)) % chunks[owner, None].clamp(min=1)
    key_slots = start[:, None] + (seen[..., None] * chunk_len + torch.arange(chunk_len, device=device)).flatten(1)
    last = end[:, None] - 1
    return (start + chunk * chunk_len).minimum(end), key_slots.minimum(last)[:-1], (key_slots <= last)[:-1]


def _visible(query_token: Tensor, key_token: Tensor, key_usable: Tensor, group: Tensor, causal: bool) -> Tensor:
    """The flat mask [slots x W] from each slot's token and group, and each group's keys [groups, W]."""
    compare = torch.lt if causal else torch.ne
    visible = compare(key_token.index_select(0, group), query_token[:, None])
    return visible.logical_and_(key_usable.index_select(0, group)).flatten()
