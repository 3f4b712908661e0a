"""Scores a model on the scenes of a split. Validation and `stratformer evaluate` both do it this way."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from stratformer.checkpoint.format import Checkpoint
from stratformer.checkpoint.settings import EvaluationSettings
from stratformer.data.points import Points
from stratformer.data.sources.scenes import Scene
from stratformer.errors import InputError
from stratformer.evaluation.scores import Evaluation
from stratformer.inference.engine import Engine
from stratformer.inference.prefetch import prefetch
from stratformer.inference.tiles.blocks import SpooledScene
from stratformer.inference.tiles.spool import ROWS_PER_PAGE
from stratformer.inference.tiles.voting import Segmentation

SceneCallback = Callable[[str, Points, Segmentation], object]


def new_evaluation(checkpoint: Checkpoint, protocol: str = "single") -> Evaluation:
    """An evaluation without scenes, with the metrics that suit the checkpoint. It imports the user's own."""
    settings = checkpoint.evaluation
    with_instances = checkpoint.is_panoptic and checkpoint.preprocessing.instance_field is not None
    min_points = settings.get("min_instance_points", EvaluationSettings().min_instance_points)
    return Evaluation(checkpoint.classes, with_instances, protocol, min_points, settings.get("metrics") or {})


def add_scenes(
    evaluation: Evaluation,
    checkpoint: Checkpoint,
    scenes: Sequence[Scene],
    *,
    workers: int | None = None,
    on_scene: SceneCallback | None = None,
    verbose: bool = False,
) -> None:
    """Run the model where it is, and count every row of every scene.

    Args:
        on_scene: called with a scene's name, its usable points with their truth, and its result.
        verbose: show progress, and warn about units or densities that are far from the training data's.
    """
    engine = Engine(checkpoint, evaluation.protocol, workers, check_input=verbose)
    waiting: deque[_LoadedScene] = deque()

    def load_ahead() -> Iterator[SpooledScene]:
        for loaded in prefetch(partial(_load, checkpoint, on_scene is not None), scenes, min(engine.workers, 4)):
            waiting.append(loaded)
            yield loaded.spooled

    for votes in tqdm(engine.run(load_ahead()), total=len(scenes), unit="scene", leave=False, disable=not verbose):
        scene, result = waiting.popleft(), votes.whole()
        evaluation.add_scene(scene.name, result, *map(scene.truth.get, ("labels", "instances", "xyz")))
        if on_scene is not None and scene.points is not None:
            on_scene(scene.name, scene.points, result)


def evaluate_scenes(
    checkpoint: Checkpoint,
    scenes: Sequence[Scene],
    *,
    device: torch.device | None = None,
    rank: int = 0,
    world_size: int = 1,
    protocol: str = "single",
    **options: Any,
) -> Evaluation:
    """Score this rank's share of the scenes. All ranks return the whole result, or raise the same error."""
    if device is not None:
        checkpoint.model.to(device)
    evaluation = new_evaluation(checkpoint, protocol)
    try:
        add_scenes(evaluation, checkpoint, scenes[rank::world_size], **options)
    except (InputError, OSError) as error:
        if world_size == 1:
            raise
        return evaluation.over_ranks(error)
    return evaluation if world_size == 1 else evaluation.over_ranks()


@dataclass
class _LoadedScene:
    """A scene set aside for the engine, its truth for all rows, and its usable points if anyone wants them."""

    name: str
    spooled: SpooledScene
    truth: dict[str, np.ndarray]
    points: Points | None


def _load(checkpoint: Checkpoint, keep_points: bool, scene: Scene) -> _LoadedScene:
    preprocessing = checkpoint.preprocessing
    spooled = SpooledScene(scene.location, preprocessing, checkpoint.tiling)
    annotations, kept = [], []
    for chunk in scene.chunks(ROWS_PER_PAGE):
        has_truth = scene.labelled or preprocessing.label_field in chunk.fields
        classes = checkpoint.classes if has_truth else None
        points = preprocessing.select(chunk, scene.location, classes if keep_points else None, spooled.num_rows)
        spooled.add(points, len(chunk))
        annotations.append({**preprocessing.annotations(chunk, scene.location, classes), "xyz": chunk.xyz})
        if keep_points:
            kept.append(points)
    truth = {key: np.concatenate([part[key] for part in annotations]) for key in annotations[0]}
    return _LoadedScene(scene.name, spooled, truth, Points.concatenate(kept) if keep_points else None)
