"""Which keys a query may attend to."""

import torch
from torch import Tensor

from stratformer.models.heads.decoder.layers import Pairs
from stratformer.models.heads.decoder.masks import MaskField
from stratformer.structures.pattern import AttentionPattern


def keys_in_masks(logits: Tensor, field: MaskField, used: Tensor, max_keys: int | None) -> Pairs:
    """Each `used` [B, Q] query sees the keys with `logits` [n, Q] of at least 0, or all of its scene if it has none.

    With `max_keys`, a larger scene offers only a random subset of that size.
    """
    offered = used[field.scene]
    if max_keys is not None:
        offered = offered & (_random_rank(field) < max_keys)[:, None]
    inside = (logits >= 0) & offered
    counts = torch.zeros_like(used, dtype=torch.int32).index_add(0, field.scene, inside.int())
    visible = inside | (offered & (counts == 0)[field.scene])
    pattern = AttentionPattern(_query_offsets(used), None, field.offsets, None, used.numel(), logits.shape[0])
    return Pairs(pattern, _in_pair_order(visible, field))


def used_peers(used: Tensor) -> Pairs:
    """Each query sees the `used` [B, Q] queries of its scene."""
    offsets = _query_offsets(used)
    mask = used[:, None, :].expand(-1, used.shape[1], -1).flatten()
    return Pairs(AttentionPattern(offsets, None, offsets, None, used.numel(), used.numel()), mask)


def _query_offsets(used: Tensor) -> Tensor:
    return torch.arange(used.shape[0] + 1, device=used.device) * used.shape[1]


def _random_rank(field: MaskField) -> Tensor:
    """Each row's place in a random order of its scene."""
    shuffled = (field.scene + torch.rand_like(field.scene, dtype=torch.float64)).argsort()
    return shuffled - field.offsets[field.scene]


def _in_pair_order(table: Tensor, field: MaskField) -> Tensor:
    """Transpose each scene's block of `table` [n, Q], since pairs are ordered by scene, query and key."""
    num_keys, num_queries = table.shape
    start, size = field.offsets[field.scene], field.offsets.diff()[field.scene]
    first_pair = start * (num_queries - 1) + torch.arange(num_keys, device=table.device)
    pair = first_pair[:, None] + size[:, None] * torch.arange(num_queries, device=table.device)
    return table.new_empty(num_keys * num_queries).scatter(0, pair.flatten(), table.flatten())
