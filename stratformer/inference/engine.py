"""Runs a model over scenes of any size. Validation, evaluation and prediction all go through here."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from stratformer.checkpoint.format import Checkpoint
from stratformer.checkpoint.settings import InstanceSettings
from stratformer.data.points import Points
from stratformer.data.samples import collate
from stratformer.errors import InputError
from stratformer.inference.instances.extraction import SceneInstances, extract_instances
from stratformer.inference.plausibility import warn_about_input
from stratformer.inference.prefetch import prefetch
from stratformer.inference.tiles.blocks import POINTS_PER_BLOCK, SpooledScene
from stratformer.inference.tiles.passes import Block, Pass, PassInput, batched
from stratformer.inference.tiles.protocols import protocol_named
from stratformer.inference.tiles.tiling import Box
from stratformer.inference.tiles.voting import SceneVotes
from stratformer.structures.batch import PointBatch

# Small tiles are batched up to this many voxels. A CPU is fastest while activations stay in its cache.
_BATCH_POINTS_CPU = 16_000
_BATCH_POINTS_GPU = 200_000
_MOST_WORKERS = 8


def choose_device(name: str | torch.device) -> torch.device:
    """The named device, checked. "cuda" is this rank's GPU; so is "auto" if there is one, otherwise the CPU."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    local_rank = os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID"))
    if gpus and local_rank is not None and str(name) in ("auto", "cuda", "gpu"):
        return torch.device("cuda", int(local_rank) % gpus)
    if name == "auto":
        return torch.device("cuda", 0) if gpus else torch.device("cpu")
    try:
        device = torch.device("cuda" if name == "gpu" else name)
        torch.empty(0, device=device)
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise InputError(f"The device '{name}' is not available; torch sees {gpus} GPUs. Use auto or cpu.") from error
    return device


@dataclass
class _Job:
    """A batch of passes over one block. Batches never span blocks, so no result depends on other scenes."""

    votes: SceneVotes
    block: Block
    inputs: list[PassInput]
    batch: PointBatch
    probabilities: list[np.ndarray] = field(default_factory=list)
    instances: list[SceneInstances] = field(default_factory=list)


class Engine:
    """Tiles scenes, runs the checkpoint's model on the device where it is, and blends the votes.

    Args:
        workers: threads that prepare tiles. By default none on a CPU, where the model uses all cores.
        check_input: warn about a scene that is unlike the training data.
    """

    def __init__(
        self, checkpoint: Checkpoint, protocol: str = "single", workers: int | None = None, check_input: bool = False
    ) -> None:
        if workers is not None and (not isinstance(workers, int) or workers < 0):
            raise InputError(f"The number of workers must be 0 or more, not {workers!r}.")
        self._checkpoint = checkpoint
        self._protocol = protocol_named(protocol)
        self._check_input = check_input
        self._device = next(checkpoint.model.parameters()).device
        on_cpu = self._device.type == "cpu"
        self._batch_points = _BATCH_POINTS_CPU if on_cpu else _BATCH_POINTS_GPU
        self.workers = (0 if on_cpu else min(_MOST_WORKERS, os.cpu_count() or 1)) if workers is None else workers

    def run(
        self, scenes: Iterable[SpooledScene], progress: Callable[[int], object] | None = None
    ) -> Iterator[SceneVotes]:
        """Yield each scene's votes, in order. `progress` is told how many more points are done."""
        started: deque[SceneVotes] = deque()
        blocks = prefetch(self._prepare_block, self._read_blocks(scenes, started), min(self.workers, 2))
        batches = (
            (votes, block, passes)
            for votes, block in blocks
            for passes in batched(block.passes(self._protocol), self._batch_points)
        )
        for job in self._forward_all(prefetch(self._prepare_job, batches, self.workers)):
            while started[0] is not job.votes:
                yield started.popleft()
            num_points = self._count_votes(job)
            if progress is not None:
                progress(num_points)
        yield from started

    def _read_blocks(
        self, scenes: Iterable[SpooledScene], started: deque[SceneVotes]
    ) -> Iterator[tuple[SceneVotes, Points, Box]]:
        for scene in scenes:
            votes = SceneVotes(scene, len(self._checkpoint.classes), self._checkpoint.is_panoptic)
            started.append(votes)
            checked = not self._check_input
            for points, box in scene.blocks():
                if not checked and 10 * len(points) >= min(scene.num_usable, POINTS_PER_BLOCK):  # not just strays
                    warn_about_input(scene, points, self._checkpoint.statistics)
                    checked = True
                yield votes, points, box

    def _prepare_block(self, work: tuple[SceneVotes, Points, Box]) -> tuple[SceneVotes, Block]:
        votes, points, box = work
        return votes, Block(points, box, self._checkpoint.preprocessing, self._checkpoint.tiling)

    def _prepare_job(self, work: tuple[SceneVotes, Block, Sequence[Pass]]) -> _Job:
        votes, block, passes = work
        inputs = [block.prepare(look) for look in passes]
        batch = collate([given.sample for given in inputs], self._checkpoint.model.geometry_builder)
        return _Job(votes, block, inputs, batch.pin_memory() if self._device.type == "cuda" else batch)

    def _forward_all(self, jobs: Iterator[_Job]) -> Iterator[_Job]:
        """Hand each job on only after starting the next, so that a GPU works while votes are counted."""
        finished = None
        for job in jobs:
            with self._inference():
                output = self._checkpoint.model(job.batch.to(self._device, non_blocking=True))
            if finished is not None:
                yield finished
            self._fetch(job, output)
            finished = job
        if finished is not None:
            yield finished

    @contextmanager
    def _inference(self) -> Iterator[None]:
        model = self._checkpoint.model
        training = [module for module in model.modules() if module.training]
        model.eval()
        try:
            with torch.no_grad():
                yield
        except torch.OutOfMemoryError as error:
            raise InputError(
                f"Out of memory with tiles of {self._checkpoint.tiling.max_points} voxels. "
                "Lower tiling.max_points (for predict: --tile-points)."
            ) from error
        finally:
            for module in training:
                module.training = True

    def _fetch(self, job: _Job, output: Any) -> None:
        logits = output.semantic_logits if self._checkpoint.is_panoptic else output
        probabilities = logits.float().softmax(dim=1).cpu().numpy()
        if not np.isfinite(probabilities).all():
            raise InputError(
                f"{job.votes.scene.name}: the model's output is not finite. "
                "Either its training diverged, or an input field holds huge values."
            )
        job.probabilities = np.split(probabilities, job.batch.offsets[1:-1].tolist())
        if self._checkpoint.is_panoptic and any(given.is_first for given in job.inputs):
            job.instances = extract_instances(output, InstanceSettings(**self._checkpoint.instances))

    @staticmethod
    def _count_votes(job: _Job) -> int:
        """Returns the number of points that were seen for the first time."""
        num_points = 0
        for index, given in enumerate(job.inputs):
            votes = job.probabilities[index][given.voxels[given.voters]] * given.weights[given.voters, None]
            job.votes.add_votes(job.block.rows, given.points[given.voters], votes)
            if given.is_first:
                rows = job.block.rows[given.points]
                num_points += int(np.count_nonzero(given.owned & (rows >= 0)))
                if job.instances:
                    likeliest = job.probabilities[index].argmax(axis=1)
                    job.votes.add_instances(rows, given.owned, given.voxels, job.instances[index], likeliest)
        return num_points
