"""Batches of examples of similar length, for sequence models."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch.distributed as dist
from torch.utils.data import Sampler

from stratformer.errors import InputError


class LengthBucketSampler(Sampler[list[int]]):
    """A batch sampler that yields every example exactly once per epoch, and equally many batches on every rank.

    An example joins the first bucket whose boundary is at least its length, or one more bucket after the last.
    A bucket's last batch may be short. Where the ranks cannot share the batches evenly, the largest are halved; only
    when no batch is left to halve are examples repeated, fewer than there are ranks.

    An epoch's batches depend on (seed, epoch) alone: call `set_epoch` before each.

    Args:
        lengths: the length of each example.
        boundaries: the buckets' rising, inclusive upper bounds.
        batch_sizes: examples per batch on one rank, one entry more than `boundaries`.
        shuffle: whether to shuffle examples and batches; otherwise batches follow their first example.
        rank, world_size: by default those of `torch.distributed` at the time of use, or 0 and 1.
    """

    def __init__(
        self,
        lengths: Sequence[int],
        boundaries: Sequence[int],
        batch_sizes: Sequence[int],
        *,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if len(batch_sizes) != len(boundaries) + 1 or min(batch_sizes) < 1:
            raise InputError(
                f"batch_sizes needs {len(boundaries) + 1} positive entries, one per boundary and one for longer "
                f"examples, but is {list(batch_sizes)}."
            )
        if any(low >= high for low, high in pairwise(boundaries)):
            raise InputError(f"boundaries must rise, but are {list(boundaries)}.")
        if (rank is None) != (world_size is None) or (rank is not None and rank not in range(world_size or 0)):
            raise InputError(f"Give both rank and world_size, the rank below it, or neither; got {rank}, {world_size}.")
        self.buckets = np.searchsorted(np.asarray(boundaries), np.asarray(lengths))
        self.batch_sizes, self.shuffle, self.seed = list(batch_sizes), shuffle, seed
        self.rank, self.world_size, self.epoch = rank, world_size, 0

    @property
    def sampler(self) -> "LengthBucketSampler":
        """Lightning calls `set_epoch` on this attribute of a batch sampler."""
        return self

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[list[int]]:
        return (batch.tolist() for batch in self._own_batches())

    def __len__(self) -> int:
        return len(self._own_batches())

    def _own_batches(self) -> list[np.ndarray]:
        rank, world_size = self._place()
        rng = np.random.default_rng([self.seed, self.epoch])
        order = rng.permutation(len(self.buckets)) if self.shuffle else np.arange(len(self.buckets))
        batches = []
        for bucket, size in enumerate(self.batch_sizes):
            members = order[self.buckets[order] == bucket]
            batches += [members[start : start + size] for start in range(0, len(members), size)]
        _even_out(batches, world_size)
        places = rng.permutation(len(batches)) if self.shuffle else np.argsort([batch[0] for batch in batches])
        return [batches[place] for place in places[rank::world_size]]

    def _place(self) -> tuple[int, int]:
        if self.rank is not None and self.world_size is not None:
            return self.rank, self.world_size
        if dist.is_available() and dist.is_initialized():
            return dist.get_rank(), dist.get_world_size()
        return 0, 1


def _even_out(batches: list[np.ndarray], world_size: int) -> None:
    """Add batches until every rank has equally many: a rank that ran out early would leave the others waiting."""
    for spare in range(-len(batches) % world_size):
        largest = max(range(len(batches)), key=lambda place: len(batches[place]))
        if len(batches[largest]) > 1:
            batches += np.array_split(batches.pop(largest), 2)
        else:
            batches.append(batches[spare])
