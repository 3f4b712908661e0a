"""The DataModule. A training batch is all that one optimiser step needs, and the run can be entered at any step."""

import signal
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch.utils.data import DataLoader, Dataset

from stratformer.data.samples import collate
from stratformer.data.sampling.plan import BatchPlan, SampleKey
from stratformer.data.sampling.training_set import TrainingSet
from stratformer.data.sources.scenes import Scene
from stratformer.launch import end_with_parent
from stratformer.structures.batch import PointBatch
from stratformer.training.course import Course
from stratformer.training.settings import LoaderSettings

_WORKER_GRACE_SECONDS = 60


class PointDataModule(LightningDataModule):
    """Yields, for each optimiser step, the list of this rank's `PointBatch`es; and for validation, lists of scenes.

    Args:
        plan: The batch plan of `samples` for this run's ranks and accumulation.
        geometry_builder: The model's, if it has one; it runs in the loader workers.

    Attributes:
        wait_seconds: How long the latest step waited for its batches.
    """

    trainer: Trainer

    def __init__(
        self,
        samples: TrainingSet,
        plan: BatchPlan,
        geometry_builder: Callable[..., Any] | None,
        val_scenes: Sequence[Scene],
        course: Course,
        settings: LoaderSettings,
    ) -> None:
        super().__init__()
        self.plan, self.val_scenes, self.course, self.settings = plan, val_scenes, course, settings
        self.wait_seconds = 0.0
        self._steps = _Steps(samples, geometry_builder)
        self._stream = self._load()

    def train_dataloader(self) -> Any:
        return _Epochs(self._stream, len(self.plan) // self.plan.batches_per_step, self._steps_left_in_epoch)

    def val_dataloader(self) -> DataLoader:
        """One scene at a time. Ranks must take equal numbers of steps, so a rank's last list may be empty."""
        rank, ranks = self.trainer.global_rank, self.trainer.world_size
        shares: Any = [
            self.val_scenes[first : first + ranks][rank : rank + 1] for first in range(0, len(self.val_scenes), ranks)
        ]
        return DataLoader(shares, batch_size=None, collate_fn=list, generator=torch.Generator())

    def transfer_batch_to_device(self, batch: list[Any], device: Any, dataloader_idx: int) -> list[Any]:
        if not self.trainer.training:
            return batch
        return [part.to(device, non_blocking=device.type == "cuda") for part in batch]

    def teardown(self, stage: str) -> None:
        self._stream.close()

    def on_exception(self, exception: BaseException) -> None:
        self._stream.close()

    def _steps_left_in_epoch(self) -> int:
        return (self.trainer.current_epoch + 1) * self.course.steps_per_epoch - self.trainer.global_step

    def _load(self) -> Generator[list[PointBatch], None, None]:
        """One loader serves all epochs, so that its workers keep prefetching where a pass over the data ends."""
        workers, asked = self.settings.workers or 0, time.perf_counter()
        for batches in DataLoader(
            self._steps,
            batch_size=None,
            sampler=self._keys(self.trainer.global_step),
            collate_fn=list,
            num_workers=workers,
            multiprocessing_context=self.settings.start_method if workers else None,
            worker_init_fn=_outlast_a_stop_signal,
            pin_memory=self.trainer.strategy.root_device.type == "cuda",
            generator=torch.Generator(),  # otherwise starting the loader would draw from the model's random state
        ):
            self.wait_seconds = time.perf_counter() - asked
            yield batches
            asked = time.perf_counter()

    def _keys(self, first: int) -> Iterator[list[list[SampleKey]]]:
        size, overfitting = self.plan.batches_per_step, self.trainer.overfit_batches  # type: ignore[attr-defined]
        for step in range(first, self.course.total_steps):
            epoch, position = divmod(step, self.course.steps_per_epoch)
            if position == 0 or step == first:
                batches = self.plan.batches(0 if overfitting else epoch, self.trainer.global_rank)
            yield batches[position * size : (position + 1) * size]


class _Epochs:
    """Cuts the run's stream of steps into Lightning's epochs."""

    def __init__(self, stream: Iterator[list[PointBatch]], length: int, steps_left: Callable[[], int]) -> None:
        self.stream, self.length, self.steps_left = stream, length, steps_left

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[list[PointBatch]]:
        yield from islice(self.stream, self.steps_left())


class _Steps(Dataset):
    def __init__(self, samples: TrainingSet, geometry_builder: Callable[..., Any] | None) -> None:
        self.samples = samples
        self.geometry_builder = geometry_builder

    def __getitem__(self, step: list[list[SampleKey]]) -> list[PointBatch]:
        return [collate([self.samples[key] for key in keys], self.geometry_builder) for keys in step]


def _outlast_a_stop_signal(worker_id: int) -> None:
    """A signal to the whole job reaches the workers too, and a worker's death would abort the final save."""
    end_with_parent()
    signal.signal(signal.SIGTERM, lambda number, frame: end_with_parent(_WORKER_GRACE_SECONDS))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
