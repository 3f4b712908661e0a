"""Scores a model on scenes. Validation and `stratformer evaluate` both do it this way."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from stratformer.checkpoint.format import Checkpoint
from stratformer.checkpoint.settings import EvaluationSettings
from stratformer.data.classes import ClassMap
from stratformer.data.points import Points
from stratformer.data.sources.scenes import Scene
from stratformer.evaluation.coarser import class_targets, coarsened
from stratformer.evaluation.scores import Evaluation
from stratformer.inference.engine import Engine
from stratformer.inference.prefetch import prefetch
from stratformer.inference.tiles.blocks import SpooledScene
from stratformer.inference.tiles.spool import ROWS_PER_PAGE
from stratformer.inference.tiles.voting import Segmentation


def new_evaluation(checkpoint: Checkpoint, protocol: str = "single", classes: ClassMap | None = None) -> Evaluation:
    """An evaluation without scenes, on the checkpoint's classes or coarser ones. It imports the user's metrics."""
    settings = EvaluationSettings(**checkpoint.evaluation)
    with_instances = checkpoint.is_panoptic and checkpoint.preprocessing.instance_field is not None
    scored = checkpoint.classes if classes is None else classes
    return Evaluation(scored, with_instances, protocol, settings.min_instance_points, settings.metrics)


def add_scenes(
    evaluation: Evaluation,
    checkpoint: Checkpoint,
    scenes: Sequence[Scene],
    *,
    workers: int | None = None,
    on_scene: Callable[[str, Points, Segmentation], object] | None = None,
    verbose: bool = False,
    outputs: Path | None = None,
) -> None:
    """Run the model where it is, and count every row of every scene.

    Args:
        on_scene: called with a scene's name, its usable points with their truth, and its result.
        verbose: show progress, and object to scenes that are unlike the training data.
        outputs: remembers the network's answers, as in `Engine`.
    """
    engine = Engine(checkpoint, evaluation.protocol, workers, check_input=verbose, outputs=outputs)
    targets = class_targets(checkpoint.classes, evaluation.classes)
    waiting: deque[_LoadedScene] = deque()

    def load_ahead() -> Iterator[SpooledScene]:
        load = partial(_load, checkpoint, evaluation, on_scene is not None, verbose)
        for loaded in prefetch(load, scenes, min(engine.workers, 4)):
            waiting.append(loaded)
            yield loaded.spooled

    started = time.perf_counter()
    for votes in tqdm(engine.run(load_ahead()), total=len(scenes), unit="scene", leave=False, disable=not verbose):
        scene, result = waiting.popleft(), coarsened(votes.whole(), targets)
        evaluation.seconds += time.perf_counter() - started
        evaluation.add_scene(scene.name, result, *map(scene.truth.get, ("labels", "instances", "xyz")))
        if on_scene is not None and scene.points is not None:
            on_scene(scene.name, scene.points, result)
        started = time.perf_counter()


@dataclass
class _LoadedScene:
    """A scene set aside for the engine, its truth for all rows, and its usable points if anyone wants them."""

    name: str
    spooled: SpooledScene
    truth: dict[str, np.ndarray]
    points: Points | None


def _load(checkpoint: Checkpoint, evaluation: Evaluation, keep_points: bool, check: bool, scene: Scene) -> _LoadedScene:
    preprocessing, source = checkpoint.preprocessing, scene.location
    spooled = SpooledScene(source, preprocessing, checkpoint.tiling)
    truths, kept = [], []
    upright_like = checkpoint.statistics if check else None
    for points, chunk in preprocessing.read(scene.chunks(ROWS_PER_PAGE), source, upright_like=upright_like):
        has_truth = scene.labelled or preprocessing.label_field in chunk.fields
        truth = preprocessing.annotations(
            chunk, source, evaluation.classes.for_scene(scene.name) if has_truth else None
        )
        if keep_points:
            assert points.rows is not None
            kept.append(replace(points, **{key: rows[points.rows - spooled.num_rows] for key, rows in truth.items()}))
        truths.append(truth | ({"xyz": chunk.xyz} if evaluation.keep_samples or evaluation.own_metrics else {}))
        spooled.unit_known = chunk.units is not None
        spooled.add(points, len(chunk))
    truth = {key: np.concatenate([part[key] for part in truths]) for key in truths[0]}
    return _LoadedScene(scene.name, spooled, truth, Points.concatenate(kept) if keep_points else None)
