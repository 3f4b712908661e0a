"""Which samples form which batch. An epoch's plan is a pure function of (seed, epoch), made before any loading."""

import heapq
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stratformer.errors import InputError

_PLAN_STREAM = 1
_REFERENCE_SHUFFLES = 4
_ATTEMPTS = 16


class SampleKey(NamedTuple):
    """Names one training sample. With the seed it fixes the sample's crop and augmentation."""

    epoch: int
    number: int
    scene: int


class BatchPlan:
    """Deals an epoch's samples into batches. Every rank gets ``len(plan)`` batches, in every epoch.

    No sample is dropped. If the samples do not suffice to fill the last step, some scenes give one more.

    Args:
        scenes: The scene of each sample of an epoch.
        size_bounds: For each scene, the most points that one of its samples can have.
        batch_points: The most points in a batch. No bound may exceed it.
        seed: The run's seed.
        world_size: The number of ranks.
        accumulate: Batches per rank and optimiser step.
        scenes_per_step: If given, each step has exactly this many samples over all ranks.

    Attributes:
        batches_per_step: ``accumulate``, or more if a rank's share of ``scenes_per_step`` would exceed the budget.
    """

    def __init__(
        self,
        scenes: Sequence[int] | np.ndarray,
        size_bounds: Sequence[int] | np.ndarray,
        batch_points: int,
        seed: int,
        world_size: int = 1,
        accumulate: int = 1,
        scenes_per_step: int | None = None,
    ) -> None:
        self._scenes = np.asarray(scenes)
        self._sizes = np.asarray(size_bounds)[self._scenes]
        self._batch_points, self._seed, self._world_size = batch_points, seed, world_size
        self._scenes_per_batch: int | None = None
        self.batches_per_step = accumulate
        if scenes_per_step is None:
            # The length must not vary between epochs, so it is that of the worst of a few trial shuffles.
            trials = (np.random.default_rng(trial).permutation(len(scenes)) for trial in range(_REFERENCE_SHUFFLES))
            self._reference = max(trials, key=lambda order: len(self._fill(order)))
            needed = len(self._fill(self._reference))
        else:
            self._scenes_per_batch = self._share_per_batch(scenes_per_step, accumulate)
            self.batches_per_step = scenes_per_step // world_size // self._scenes_per_batch
            needed = -(-len(scenes) // self._scenes_per_batch)
        self._length = -(-needed // (world_size * self.batches_per_step)) * self.batches_per_step

    def __len__(self) -> int:
        return self._length

    def batches(self, epoch: int, rank: int = 0) -> list[list[SampleKey]]:
        """Returns one rank's batches for an epoch. Slice the list to enter the epoch at a later step."""
        rng = np.random.default_rng([self._seed, _PLAN_STREAM, epoch])
        total = self._length * self._world_size
        if self._scenes_per_batch is None:
            batches = self._within_budget(rng, total)
        else:
            batches = self._numbers(rng, total * self._scenes_per_batch).reshape(total, -1).tolist()
        scenes = self._scenes.tolist()
        return [
            [SampleKey(epoch, number, scenes[number % len(scenes)]) for number in batch]
            for batch in batches[rank :: self._world_size]
        ]

    def _share_per_batch(self, scenes_per_step: int, accumulate: int) -> int:
        share, remainder = divmod(scenes_per_step, self._world_size * accumulate)
        if remainder or share < 1:
            raise InputError(
                f"data.scenes_per_step={scenes_per_step} cannot be shared evenly among {self._world_size} rank(s) that "
                f"accumulate {accumulate} batch(es). Make it a multiple of {self._world_size * accumulate}, or null."
            )
        fitting = max(1, self._batch_points // int(self._sizes.max()))
        return max(count for count in range(1, min(share, fitting) + 1) if share % count == 0)

    def _numbers(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """All sample numbers shuffled, then as many from further rounds over the same scenes as make ``count``."""
        size = len(self._scenes)
        return np.concatenate([rng.permutation(size) + start for start in range(0, count, size)])[:count]

    def _within_budget(self, rng: np.random.Generator, total: int) -> list[list[int]]:
        if total >= len(self._scenes):
            return self._numbers(rng, total)[:, None].tolist()
        orders = itertools.chain((rng.permutation(len(self._scenes)) for _ in range(_ATTEMPTS)), [self._reference])
        batches = next(batches for batches in map(self._fill, orders) if len(batches) <= total)
        fullest = [(-len(batch), batch) for batch in batches]
        heapq.heapify(fullest)
        while len(fullest) < total:
            _, batch = heapq.heappop(fullest)
            for half in (batch[::2], batch[1::2]):
                heapq.heappush(fullest, (-len(half), half))
        return [fullest[position][1] for position in rng.permutation(total)]

    def _fill(self, order: np.ndarray) -> list[list[int]]:
        batches: list[list[int]] = []
        room = -1
        for number, size in zip(order.tolist(), self._sizes[order].tolist(), strict=True):
            if size > room:
                batches.append([])
                room = self._batch_points
            batches[-1].append(number)
            room -= size
        return batches
