"""Who attends to whom: groups of queries that share a list of keys."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stratformer.structures.checks import as_count, as_integers, as_offsets, check_range, check_same_device
from stratformer.structures.transfer import Transferable


@dataclass(eq=False, repr=False)
class AttentionPattern(Transferable):
    """Groups of queries, each with one list of keys. Build one with `from_groups`, `from_pairs` or `from_offsets`.

    In group g the queries `query_index[query_offsets[g]:query_offsets[g + 1]]` attend to the like slice of
    `key_index`; an index of None stands for the rows in order. A query is in at most one group, a key in any number.
    The constructor wraps int64 tensors without reading them, so that it traces. Masks and biases may then be longer.
    """

    query_offsets: Tensor
    query_index: Tensor | None
    key_offsets: Tensor
    key_index: Tensor | None
    num_queries: int
    num_keys: int
    query_rank: Tensor | None = None
    key_rank: Tensor | None = None
    # After from_pairs: for each pair in group order, its place in the caller's list.
    _pair_order: Tensor | None = None
    # The pair count as the length of an empty tensor, whose sizes torch.compile treats as dynamic.
    _pair_extent: Tensor | None = None

    @classmethod
    def from_groups(
        cls,
        query_offsets: Tensor,
        query_index: Tensor,
        key_offsets: Tensor,
        key_index: Tensor,
        num_queries: int,
        num_keys: int,
    ) -> AttentionPattern:
        """Explicit groups. Entries past the last offset are ignored."""
        num_queries, num_keys = as_count("num_queries", num_queries), as_count("num_keys", num_keys)
        query_offsets, key_offsets = _matching_offsets(query_offsets, key_offsets)
        query_index = _listed_rows("query", query_offsets, query_index, num_queries)
        key_index = _listed_rows("key", key_offsets, key_index, num_keys)
        listed, counts = query_index.unique(return_counts=True)
        if len(listed) < len(query_index):
            raise ValueError(
                f"query_index lists query {listed[counts > 1][0]} more than once, but a query is in at most one group; "
                "join its keys into one list or use from_pairs"
            )
        return cls(query_offsets, query_index, key_offsets, key_index, num_queries, num_keys)._counted()

    @classmethod
    def from_pairs(cls, query_index: Tensor, key_index: Tensor, num_queries: int, num_keys: int) -> AttentionPattern:
        """One (query, key) pair per entry, in any order. A repeated pair counts twice."""
        num_queries, num_keys = as_count("num_queries", num_queries), as_count("num_keys", num_keys)
        query_index, key_index = as_integers("query_index", query_index), as_integers("key_index", key_index)
        check_same_device(query_index=query_index, key_index=key_index)
        if len(query_index) != len(key_index):
            raise ValueError(f"query_index has {len(query_index)} entries but key_index has {len(key_index)}")
        check_range("query_index", query_index, num_queries)
        check_range("key_index", key_index, num_keys)
        sorted_queries, order = query_index.sort(stable=True)
        query_offsets = torch.arange(num_queries + 1, device=order.device)
        key_offsets = torch.searchsorted(sorted_queries, query_offsets)
        pattern = cls(query_offsets, None, key_offsets, key_index[order], num_queries, num_keys, _pair_order=order)
        return pattern._counted()

    @classmethod
    def from_offsets(cls, query_offsets: Tensor, key_offsets: Tensor) -> AttentionPattern:
        """Packed sets: every query of set b attends to every key of set b."""
        query_offsets, key_offsets = _matching_offsets(query_offsets, key_offsets)
        return cls(query_offsets, None, key_offsets, None, int(query_offsets[-1]), int(key_offsets[-1]))._counted()

    def with_ranks(self, query_rank: Tensor, key_rank: Tensor) -> AttentionPattern:
        """A copy in which `causal` lets query i see key j when `key_rank[j] <= query_rank[i]`."""
        query_rank, key_rank = as_integers("query_rank", query_rank), as_integers("key_rank", key_rank)
        check_same_device(pattern=self.query_offsets, query_rank=query_rank, key_rank=key_rank)
        if len(query_rank) != self.num_queries or len(key_rank) != self.num_keys:
            raise ValueError(
                f"ranks need one entry for each of {self.num_queries} queries and {self.num_keys} keys, "
                f"got {len(query_rank)} and {len(key_rank)}"
            )
        return replace(self, query_rank=query_rank, key_rank=key_rank)

    @property
    def device(self) -> torch.device:
        return self.query_offsets.device

    @property
    def num_groups(self) -> int:
        return len(self.query_offsets) - 1

    @property
    def num_pairs(self) -> int:
        if self._pair_extent is not None:
            return self._pair_extent.shape[0]
        return int(pair_offsets(self.query_offsets, self.key_offsets)[-1])

    def pairs(self) -> tuple[Tensor, Tensor]:
        """The query row and the key row of every pair, in the order that `mask` and `bias` follow."""
        starts = pair_offsets(self.query_offsets, self.key_offsets)
        pair = torch.arange(self.num_pairs, device=self.device)
        _, query_slot, key_slot = locate_pairs(pair, starts, self.query_offsets, self.key_offsets)
        query, key = rows_at(self.query_index, query_slot), rows_at(self.key_index, key_slot)
        return self._to_caller_order(query), self._to_caller_order(key)

    def __repr__(self) -> str:
        return f"AttentionPattern(groups={self.num_groups}, queries={self.num_queries}, keys={self.num_keys})"

    def _to_group_order(self, per_pair: Tensor) -> Tensor:
        return per_pair if self._pair_order is None else per_pair.index_select(0, self._pair_order)

    def _to_caller_order(self, per_pair: Tensor) -> Tensor:
        if self._pair_order is None:
            return per_pair
        return torch.zeros_like(per_pair).index_copy(0, self._pair_order, per_pair)

    def _counted(self) -> AttentionPattern:
        return replace(self, _pair_extent=self.query_offsets.new_empty((self.num_pairs, 0)))


def pair_offsets(query_offsets: Tensor, key_offsets: Tensor) -> Tensor:
    """[groups + 1]: where each group's pairs start when pairs are ordered by group, query, key."""
    return torch.nn.functional.pad((query_offsets.diff() * key_offsets.diff()).cumsum(0), (1, 0))


def locate_pairs(
    pair: Tensor, starts: Tensor, query_offsets: Tensor, key_offsets: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The group of each numbered pair, and its slots in the query and key lists. `starts` are the pair offsets."""
    group = torch.searchsorted(starts, pair, right=True) - 1
    first_key = key_offsets[group]
    key_count = key_offsets[group + 1] - first_key
    within = pair - starts[group]
    return group, query_offsets[group] + within // key_count, first_key + within % key_count


def rows_at(index: Tensor | None, slot: Tensor) -> Tensor:
    """The rows that a query or key list holds at `slot`."""
    return slot if index is None else index[slot]


def _matching_offsets(query_offsets: Tensor, key_offsets: Tensor) -> tuple[Tensor, Tensor]:
    query_offsets, key_offsets = as_offsets("query_offsets", query_offsets), as_offsets("key_offsets", key_offsets)
    check_same_device(query_offsets=query_offsets, key_offsets=key_offsets)
    if len(query_offsets) != len(key_offsets):
        raise ValueError(
            f"query_offsets describes {len(query_offsets) - 1} groups but key_offsets {len(key_offsets) - 1}"
        )
    return query_offsets, key_offsets


def _listed_rows(side: str, offsets: Tensor, index: Tensor, size: int) -> Tensor:
    index = as_integers(f"{side}_index", index)
    check_same_device(**{f"{side}_offsets": offsets, f"{side}_index": index})
    listed = int(offsets[-1])
    if listed > len(index):
        raise ValueError(f"{side}_offsets ends at {listed} but {side}_index has only {len(index)} entries")
    check_range(f"{side}_index", index[:listed], size)
    return index[:listed]
