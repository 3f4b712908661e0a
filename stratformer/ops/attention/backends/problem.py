"""What the attention op hands to a backend, and the two rules that every backend must follow to the bit.

A backend is a module with

    forward(problem) -> (out [Nq, H, Dv] in q's dtype, lse [Nq, H] in the sum dtype), both contiguous
    backward(problem, out, lse, grad_out, grad_lse, gradients) -> None, which fills `gradients`
"""

from typing import NamedTuple

import torch
from torch import Tensor

_LOW_32 = 0xFFFFFFFF


class Problem(NamedTuple):
    """Checked arguments, all on one device. Everything but q, k and v is contiguous.

    The sum dtype is float64 for float64 inputs and float32 otherwise. Pairs are numbered by group, query, key.
    """

    q: Tensor  # [Nq, H, D], any strides
    k: Tensor  # [Nk, H, D]
    v: Tensor  # [Nk, H, Dv]
    query_table: Tensor | None  # [L, H, D, 3], sum dtype
    key_table: Tensor | None  # [L, H, D, 3]
    value_table: Tensor | None  # [L, H, Dv, 3]
    bias: Tensor | None  # [at least pairs, 1 or H], sum dtype; -inf hides a pair
    mask: Tensor | None  # [at least pairs, 1 or H], bool
    query_offsets: Tensor  # [groups + 1], int64 like all indices and ranks
    query_index: Tensor | None  # None: rows in order. May be longer than the last offset.
    key_offsets: Tensor
    key_index: Tensor | None
    query_rank: Tensor | None  # [Nq]; only with `causal`
    key_rank: Tensor | None  # [Nk]
    query_xyz: Tensor | None  # [Nq, 3], float32; only with a table
    key_xyz: Tensor | None  # [Nk, 3]
    seed: Tensor | None  # [1], int64, not negative; only with dropout
    scale: float
    position_offset: float
    inverse_step: float
    causal: bool
    dropout: float  # 0 to 1, both included

    @property
    def tables(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        return self.query_table, self.key_table, self.value_table

    @property
    def num_bins(self) -> int:
        """L, or 0 without tables."""
        return next((table.shape[0] for table in self.tables if table is not None), 0)

    @property
    def drop_threshold(self) -> int:
        """A pair is kept when its 24-bit hash is at least this."""
        return round(self.dropout * (1 << 24))

    @property
    def keep_scale(self) -> float:
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0


class Gradients(NamedTuple):
    """Uninitialised tensors, shaped and typed like their inputs, of which `backward` writes every entry.

    q, k and v may be strided views with a contiguous last axis. The others are contiguous, and None where the input
    is absent; `bias` is also None when nobody needs its gradient.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    query_table: Tensor | None
    key_table: Tensor | None
    value_table: Tensor | None
    bias: Tensor | None


class Groups(NamedTuple):
    """A pattern as the unfused steps take it."""

    query_offsets: Tensor
    query_index: Tensor | None
    key_offsets: Tensor
    key_index: Tensor | None
    num_queries: int
    num_keys: int
    num_pairs: int


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def position_bins(query_xyz: Tensor, key_xyz: Tensor, offset: float, inverse_step: float, num_bins: int) -> Tensor:
    """The bin rule for float32 coordinates. Both constants are rounded to float32 first; NaN falls into bin 0."""
    scaled = ((query_xyz - key_xyz) + query_xyz.new_tensor(offset)) * query_xyz.new_tensor(inverse_step)
    return scaled.nan_to_num(nan=0.0).clamp(0, num_bins - 1).long()


def dropout_hash(seed: Tensor, pair: Tensor, head: Tensor) -> Tensor:
    """24 random bits for each (pair, head), in wrapping unsigned 32-bit arithmetic."""
    stream = _mix((seed >> 32) + (pair >> 32) * 0x9E3779B1 + head * 0x85EBCA77)
    return _mix(_mix(pair + (seed & _LOW_32)) ^ stream) >> 8


def _mix(bits: Tensor) -> Tensor:
    # The constants are those of Chris Wellons' "lowbias32" integer hash.
    bits = bits & _LOW_32
    bits = ((bits ^ (bits >> 16)) * 0x7FEB352D) & _LOW_32
    bits = ((bits ^ (bits >> 15)) * 0x846CA68B) & _LOW_32
    return bits ^ (bits >> 16)
