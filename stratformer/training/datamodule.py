"""The DataModule: one stream of optimiser steps that runs through all epochs and can be entered at any step."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import LightningDataModule
from torch import Generator
from torch.utils.data import DataLoader, Dataset

from stratformer.data.samples import collate
from stratformer.data.sampling.plan import BatchPlan, SampleKey
from stratformer.data.sampling.training_set import TrainingSet
from stratformer.structures.batch import PointBatch
from stratformer.training.settings import LoaderSettings

_WORKER_GRACE_SECONDS = 60


class PointDataModule(LightningDataModule):
    """Yields, for each optimiser step, the list of this rank's batches with their geometry.

    Lightning sees the whole run as one epoch, so workers keep prefetching where one pass over the data ends.

    Args:
        samples: The prepared training set.
        plan: Its batch plan for this run's ranks and accumulation.
        geometry_builder: The model's; it runs in the loader workers.
        total_steps: Length of the run.
        settings: Workers and their start method.
    """

    def __init__(
        self,
        samples: TrainingSet,
        plan: BatchPlan,
        geometry_builder: Callable[..., Any],
        total_steps: int,
        settings: LoaderSettings,
    ) -> None:
        super().__init__()
        self.plan = plan
        self.total_steps = total_steps
        self.settings = settings
        self._steps = _Steps(samples, geometry_builder)

    def train_dataloader(self) -> DataLoader:
        assert self.trainer is not None
        workers = self.settings.workers or 0
        return DataLoader(
            self._steps,
            batch_size=None,
            sampler=_StepKeys(self.plan, self.trainer.global_rank, self.trainer.global_step, self.total_steps),
            collate_fn=list,
            num_workers=workers,
            multiprocessing_context=self.settings.start_method if workers else None,
            worker_init_fn=_live_as_long_as_the_parent,
            pin_memory=self.trainer.strategy.root_device.type == "cuda",
            generator=Generator(),  # otherwise starting the loader would draw from the model's random state
        )

    def transfer_batch_to_device(self, batch: list[PointBatch], device: Any, dataloader_idx: int) -> list[PointBatch]:
        return [part.to(device, non_blocking=device.type == "cuda") for part in batch]


def steps_per_epoch(plan: BatchPlan) -> int:
    return len(plan) // plan.batches_per_step


class _StepKeys:
    """The sample keys of one rank's batches, step by step from `first` up to `end`."""

    def __init__(self, plan: BatchPlan, rank: int, first: int, end: int) -> None:
        self.plan, self.rank, self.first, self.end = plan, rank, first, end

    def __iter__(self) -> Iterator[list[list[SampleKey]]]:
        size = self.plan.batches_per_step
        for step in range(self.first, self.end):
            epoch, position = divmod(step, steps_per_epoch(self.plan))
            if position == 0 or step == self.first:
                batches = self.plan.batches(epoch, self.rank)
            yield batches[position * size : (position + 1) * size]


class _Steps(Dataset):
    def __init__(self, samples: TrainingSet, geometry_builder: Callable[..., Any]) -> None:
        self.samples = samples
        self.geometry_builder = geometry_builder

    def __getitem__(self, step: list[list[SampleKey]]) -> list[PointBatch]:
        return [collate([self.samples[key] for key in keys], self.geometry_builder) for keys in step]


def _live_as_long_as_the_parent(worker_id: int) -> None:
    """Outlive a stop signal to the whole job, as a worker's death would abort the final save, but not a killed parent.

    An orphaned worker could block for ever on its queue, and a forked one holds the run folder's lock.
    """
    parent = multiprocessing.parent_process()
    assert parent is not None

    def exit_with_parent(timeout: float | None) -> None:
        parent.join(timeout)
        os._exit(0)

    def watch(timeout: float | None) -> None:
        threading.Thread(target=exit_with_parent, args=(timeout,), daemon=True).start()

    watch(None)
    signal.signal(signal.SIGTERM, lambda number, frame: watch(_WORKER_GRACE_SECONDS))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
