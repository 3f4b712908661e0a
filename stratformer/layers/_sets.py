"""Offsets and masks as the sequence layers take them."""

import torch
from torch import Tensor
from torch.library import register_fake

from stratformer.errors import InputError
from stratformer.ops.operators import operator
from stratformer.structures.pattern import locate_pairs, pair_offsets


def equal_offsets(sets: int, length: int, device: torch.device) -> Tensor:
    """Offsets [sets + 1] of a padded batch whose rows are laid end to end."""
    return torch.arange(sets + 1, device=device) * length


def checked_offsets(offsets: Tensor, rows: Tensor, name: str) -> Tensor:
    """`offsets` as int64 on the device of `rows`, which they must cover. Offsets on the CPU spare a GPU a wait."""
    if not isinstance(offsets, Tensor) or offsets.ndim != 1 or offsets.dtype not in (torch.int32, torch.int64):
        raise InputError(f"{name} must be a one-dimensional int32 or int64 tensor, such as torch.tensor([0, 5, 12]).")
    return _check_values(offsets, rows.shape[0], name).to(rows.device, non_blocking=rows.is_cuda)


def key_of_pairs(query_offsets: Tensor, key_offsets: Tensor, pairs: int) -> Tensor:
    """The key row [pairs] of each pair when set b attends to set b; unlike `pattern.pairs()`, this traces."""
    pair = torch.arange(pairs, device=key_offsets.device)
    return locate_pairs(pair, pair_offsets(query_offsets, key_offsets), query_offsets, key_offsets)[2]


# The checks are ops of their own, so that compiled networks run them too: the kernels trust what passes.
# Each returns a copy of what it checked, and its caller goes on with that copy, so that it cannot be pruned.
@operator("check_offsets")
def _check_values(offsets: Tensor, rows: int, name: str) -> Tensor:
    values = offsets.tolist()
    if not values or values[0] != 0 or values[-1] != rows or values != sorted(values):
        raise InputError(f"{name} must rise from 0 to the number of rows, {rows}, but are {offsets}.")
    return offsets.to(torch.int64, copy=True, memory_format=torch.contiguous_format)


@register_fake(_check_values)
def _(offsets: Tensor, rows: int, name: str) -> Tensor:
    return offsets.new_empty(offsets.shape, dtype=torch.int64)


@operator("check_pair_count")
def check_pair_count(query_offsets: Tensor, key_offsets: Tensor, rows: int) -> Tensor:
    """`key_offsets`, if a bias of this many rows has one for each pair."""
    pairs = int(pair_offsets(query_offsets, key_offsets)[-1])
    if pairs != rows:
        raise InputError(f"A packed attn_bias has one row per pair of query and key, {pairs}, but has {rows}.")
    return key_offsets.clone()


@register_fake(check_pair_count)
def _(query_offsets: Tensor, key_offsets: Tensor, rows: int) -> Tensor:
    return torch.empty_like(key_offsets)
