"""Runs a model over scenes of any size. Validation, evaluation and prediction all go through here."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stratformer.checkpoint.format import Checkpoint
from stratformer.checkpoint.settings import InstanceSettings
from stratformer.data.points import Points
from stratformer.errors import InputError
from stratformer.inference.instances.extraction import SceneInstances, class_probabilities, extract_instances
from stratformer.inference.network import Network
from stratformer.inference.plausibility import warn_about_spacing
from stratformer.inference.prefetch import prefetch
from stratformer.inference.tiles.blocks import POINTS_PER_BLOCK, SpooledScene
from stratformer.inference.tiles.passes import Block, Pass, PassInput, batched
from stratformer.inference.tiles.protocols import protocol_named
from stratformer.inference.tiles.tiling import Box
from stratformer.inference.tiles.voting import SceneVotes
from stratformer.launch import cores
from stratformer.structures.batch import PointBatch

# Small tiles are batched up to this many voxels. A CPU is fastest while activations stay in its cache.
_BATCH_POINTS_CPU = 16_000
_BATCH_POINTS_GPU = 200_000
_MOST_WORKERS = 8
_NARROWEST_SPLIT = 8  # voxels

Projection = Callable[[torch.Tensor], torch.Tensor]


@dataclass
class _Job:
    """A batch of passes over one block. Batches never span blocks, so no result depends on other scenes."""

    votes: SceneVotes
    block: Block
    inputs: list[PassInput]
    batch: PointBatch
    answers: list[np.ndarray] = field(default_factory=list)  # per pass [voxels, classes + features]
    instances: list[SceneInstances] = field(default_factory=list)


class Engine:
    """Tiles scenes, runs the checkpoint's model on the device where it is, and blends the votes.

    Args:
        workers: threads that prepare tiles. By default none on a CPU, where the model uses all cores.
        check_input: warn about a scene whose unit is unknown and seems not to be the training data's.
        with_masks: keep the masks that AP ranks, for `SceneVotes.whole`.
        outputs: a folder for the network's outputs, so that other `instances` settings can be tried without running it
            again. Use one for each checkpoint.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        protocol: str = "single",
        workers: int | None = None,
        check_input: bool = False,
        with_masks: bool = True,
        outputs: Path | None = None,
    ) -> None:
        if workers is not None and (not isinstance(workers, int) or workers < 0):
            raise InputError(f"The number of workers must be 0 or more, not {workers!r}.")
        self._checkpoint = checkpoint
        self._protocol = protocol_named(protocol)
        self._check_input, self._with_masks = check_input, with_masks
        self._network = Network(checkpoint, outputs)
        self._instances = InstanceSettings(**checkpoint.instances)
        on_cpu = self._network.device.type == "cpu"
        self._batch_points = _BATCH_POINTS_CPU if on_cpu else _BATCH_POINTS_GPU
        self.workers = (0 if on_cpu else min(_MOST_WORKERS, cores())) if workers is None else workers

    def run(
        self,
        scenes: Iterable[SpooledScene],
        progress: Callable[[int], object] | None = None,
        features: Projection | None = None,
    ) -> Iterator[SceneVotes]:
        """Yield each scene's votes, in order.

        Args:
            progress: is told how many more points are done.
            features: makes of the backbone's features [n, C] what is to be blended and kept for each point.
        """
        started: deque[SceneVotes] = deque()
        blocks = prefetch(self._prepare_block, self._read_blocks(scenes, started), min(self.workers, 2))
        batches = (
            (votes, block, passes) for votes, block in blocks for passes in batched(block.passes(), self._batch_points)
        )
        for job in self._forward_all(prefetch(self._prepare_job, batches, self.workers), features):
            while started[0] is not job.votes:
                yield started.popleft()
            for given, answer in zip(job.inputs, job.answers, strict=True):
                job.votes.add_votes(job.block, given.voters, answer[given.sources] * given.weights[:, None])
                if given.look.is_first and progress is not None:
                    progress(job.block.count_owned(given.look.tile))
            self._add_instances(job)
        yield from started

    def _read_blocks(
        self, scenes: Iterable[SpooledScene], started: deque[SceneVotes]
    ) -> Iterator[tuple[SceneVotes, Points, Box]]:
        for scene in scenes:
            votes = SceneVotes(scene, len(self._checkpoint.classes), self._checkpoint.is_panoptic)
            started.append(votes)
            checked = scene.unit_known or not self._check_input
            for points, box in scene.blocks():
                if not checked and 10 * len(points) >= min(scene.num_usable, POINTS_PER_BLOCK):  # not just strays
                    warn_about_spacing(scene.name, points.xyz, self._checkpoint.statistics)
                    checked = True
                yield votes, points, box

    def _prepare_block(self, work: tuple[SceneVotes, Points, Box]) -> tuple[SceneVotes, Block]:
        votes, points, box = work
        return votes, Block(points, box, self._checkpoint.preprocessing, self._checkpoint.tiling, self._protocol)

    def _prepare_job(self, work: tuple[SceneVotes, Block, Sequence[Pass]]) -> _Job:
        votes, block, passes = work
        inputs = [block.prepare(look) for look in passes]
        return _Job(votes, block, inputs, self._network.batch([given.sample for given in inputs]))

    def _forward_all(self, jobs: Iterable[_Job], project: Projection | None = None) -> Iterator[_Job]:
        """Hand each job on only after starting the next, so that a GPU works while votes are counted."""
        finished = None
        for job in jobs:
            output, features = self._network(job.batch, with_features=project is not None)
            if finished is not None:
                yield finished
            self._fetch(job, output, None if project is None else project(features.float()))
            finished = job
        if finished is not None:
            yield finished

    def _fetch(self, job: _Job, output: Any, features: torch.Tensor | None) -> None:
        logits = output.semantic_logits if self._checkpoint.is_panoptic else output
        probabilities = class_probabilities(logits)
        answers = (probabilities if features is None else torch.cat([probabilities, features], dim=1)).cpu().numpy()
        if not np.isfinite(answers).all():
            raise InputError(
                f"{job.votes.scene.name}: the model's output is not finite. "
                "Either its training diverged, or an input field holds huge values."
            )
        job.answers = np.split(answers, job.batch.offsets[1:-1].tolist())
        if self._checkpoint.is_panoptic and any(given.look.is_first for given in job.inputs):
            positions = [given.sample.xyz for given in job.inputs]
            job.instances = extract_instances(output, self._instances, positions, self._with_masks)

    def _add_instances(self, job: _Job) -> None:
        """A tile with more objects than the queries can find has its instances found again, in halves."""
        for given, answer, found in zip(job.inputs, job.answers, job.instances, strict=False):
            tile = given.look.tile
            if not given.look.is_first:
                continue
            if found.crowded and tile.box.size.max() > _NARROWEST_SPLIT:
                halves = batched(iter(job.block.halve(tile)), self._batch_points)
                for part in self._forward_all(self._prepare_job((job.votes, job.block, looks)) for looks in halves):
                    self._add_instances(part)
                continue
            points, places = job.block.members(tile)
            likeliest = answer[:, : len(self._checkpoint.classes)].argmax(axis=1)
            job.votes.add_instances(job.block.rows[points], tile.owned[places], places, found, likeliest)
