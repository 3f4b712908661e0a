"""Scores checkpoints on a split, in one process or under any launcher."""

import glob
import json
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from stratformer._files import PathLike, check_output
from stratformer.checkpoint.format import Checkpoint, checkpoint_hash
from stratformer.data.content import name_hash
from stratformer.data.preprocessing import Preprocessing
from stratformer.errors import InputError
from stratformer.evaluation.comparison import COMPARISON_FILES, Comparison, Result
from stratformer.evaluation.overrides import Settings, load_changed
from stratformer.evaluation.results import check_results, write_results
from stratformer.evaluation.scenes import add_scenes, new_evaluation
from stratformer.evaluation.scores import Evaluation
from stratformer.evaluation.selection import Selection, reconcile, select
from stratformer.evaluation.submission import write_kitti_submission, write_scannet_submission, zip_kitti_submission
from stratformer.evaluation.truth import check_classifications, mark_trained_on
from stratformer.inference.network import choose_device
from stratformer.launch import launched, process_group, run_ranks
from stratformer.settings import flatten, require


def evaluate(checkpoint: PathLike, **settings: Any) -> dict[str, Any]:
    """Score a checkpoint, and return the content of metrics.json. Files are written only with a `run_dir`.

    The settings are those of `stratformer evaluate`, such as `split="test", data={"root": folder}`.
    """
    paths = find_checkpoints([checkpoint])
    require(len(paths) == 1, f"{checkpoint} matches {len(paths)} checkpoints. Use `compare`.")
    return run(paths, Settings(**settings), _as_overrides(settings))[0][0].metrics


def compare(checkpoints: Sequence[PathLike], **settings: Any) -> Comparison:
    """Score checkpoints on the same scenes, or with `pool=True` each on its own fold. Settings are as in `evaluate`."""
    _, comparison = run(find_checkpoints(checkpoints), Settings(**settings), _as_overrides(settings))
    if comparison is None:
        raise InputError("A comparison needs several checkpoints. Use `evaluate` for one.")
    return comparison


def find_checkpoints(arguments: Sequence[PathLike]) -> list[str]:
    """Expand patterns, which no shell does behind `checkpoint=`."""
    paths = []
    for text in (os.fspath(argument) for argument in arguments):
        paths += [text] if os.path.exists(text) else sorted(glob.glob(text)) or [text]
    return paths


def run(
    paths: Sequence[str],
    settings: Settings,
    overrides: Sequence[str] = (),
    on_result: Callable[[Result], object] | None = None,
    outputs: Path | None = None,
) -> tuple[list[Result], Comparison | None]:
    """Each checkpoint's result, then that of the pooled folds if asked for; and their comparison if there are several.

    Args:
        overrides: how the settings were given, for metrics.json.
        on_result: called on the first rank as soon as a result is there.
        outputs: a folder that keeps the networks' answers from one call to the next.
    """
    require(paths, "Name the checkpoint: `stratformer evaluate checkpoint=FILE data.root=DIR`.")
    require(len(paths) > 1 or not settings.pool, "pool=true needs several checkpoints, one per fold.")
    require(settings.run_dir is not None or not settings.submission, "submission=true needs a run_dir.")
    run_dir, results, comparison = settings.run_dir, [], None
    folders = [run_dir / str(number) if run_dir and len(paths) > 1 else run_dir for number in range(len(paths))]
    _check_folders(folders, settings)
    jobs = [_prepare(path, folder, settings) for path, folder in zip(paths, folders, strict=True)]
    selections = reconcile([job.selection for job in jobs], settings)
    if settings.pool:
        Evaluation.pool(job.empty for job in jobs)  # A difference shows before the first fold is run.

    def finish(name: str, evaluation: Evaluation, job: _Job, checkpoint: Any, stored: Mapping[str, Any]) -> None:
        metrics = evaluation.to_dict(job.selection.split, checkpoint)
        metrics["details"] |= {"overrides": list(overrides), "settings": job.applied}
        results.append(Result(name, evaluation, metrics, job.folder, stored, job.group))
        if is_first_rank and job.folder:
            write_results(job.folder, evaluation, metrics, job.preprocessing)
        if is_first_rank and on_result:
            on_result(results[-1])

    with process_group() as is_first_rank:
        for job, selection in zip(jobs, selections, strict=True):
            evaluation = _score(replace(job, selection=selection), settings, outputs)
            if is_first_rank and job.folder and settings.submission and job.is_kitti:
                zip_kitti_submission(job.folder / "submission", list(evaluation.scenes))
            finish(selection.path, evaluation, job, selection.path, job.recipe)
    if settings.pool:
        pooled = Evaluation.pool(result.evaluation for result in results)
        finish("pooled", pooled, replace(jobs[0], folder=run_dir, applied={}, group=None), list(paths), {})
    if len(paths) > 1:
        comparison = Comparison(results, paired=not settings.pool)
        if is_first_rank and run_dir:
            comparison.write(run_dir)
    return results, comparison


@dataclass(frozen=True)
class _Job:
    """All about one checkpoint but its model, of which only one is in memory at a time.

    Attributes:
        applied: the settings that it is applied with.
        recipe: by dotted name, those and the settings that it was trained with.
        group: its training run's group in W&B.
    """

    selection: Selection
    folder: Path | None
    empty: Evaluation
    preprocessing: Preprocessing
    is_kitti: bool
    applied: dict[str, Any]
    recipe: dict[str, Any]
    group: str | None


def _check_folders(folders: Sequence[Path | None], settings: Settings) -> None:
    if settings.run_dir is None:
        return
    flag, several = "overwrite=true", len(folders) > 1
    for folder in filter(None, [*folders, settings.run_dir if settings.pool else None]):
        check_results(folder, settings.overwrite, flag)
        if settings.submission:
            for path in [folder / "submission.zip", *islice(filter(Path.is_file, folder.glob("submission/**/*")), 1)]:
                check_output(path, settings.overwrite, flag)
    for name in COMPARISON_FILES if several else ():
        check_output(settings.run_dir / name, settings.overwrite, flag)


def _load(path: str, settings: Settings) -> tuple[Checkpoint, Evaluation]:
    checkpoint, classes = load_changed(path, settings)
    evaluation = new_evaluation(checkpoint, checkpoint.evaluation["protocol"], classes)
    evaluation.keep_samples = settings.run_dir is not None
    return checkpoint, evaluation


def _prepare(path: str, folder: Path | None, settings: Settings) -> _Job:
    checkpoint, empty = _load(path, settings)
    choose_device(settings.trainer.accelerator)
    applied = {"evaluation": checkpoint.evaluation, "tiling": asdict(checkpoint.tiling)}
    if checkpoint.is_panoptic:
        applied |= {"instances": checkpoint.instances, "num_queries": checkpoint.model.num_queries}  # type: ignore[dict-item]
    described = {"model": checkpoint.model.arguments, "data": checkpoint.preprocessing.to_dict()}
    recipe = {**(checkpoint.run.get("settings") or flatten(described)), **flatten(applied)}
    recipe["training scans"] = f"{len(checkpoint.trained_on)} ({name_hash(str(sorted(checkpoint.trained_on)))[7:15]})"
    recipe["tuned from"] = [f"{parent['name']} ({parent['sha256'][:8]})" for parent in checkpoint.lineage]
    return _Job(
        select(path, checkpoint, empty, settings),
        folder,
        empty,
        checkpoint.preprocessing,
        checkpoint.dataset.get("kind") == "semantickitti",
        applied,
        recipe,
        (checkpoint.run.get("wandb") or {}).get("group"),
    )


def _score(job: _Job, settings: Settings, outputs: Path | None) -> Evaluation:
    scenes = job.selection.scenes
    shares = run_ranks(partial(_score_share, job, settings, outputs), settings.trainer.devices)
    evaluation = Evaluation.pool(map(pickle.loads, shares))
    for scene in scenes:
        evaluation.facts[scene.name]["hash"] = scene.content_hash
    mark_trained_on(evaluation, job.selection.trained_on)
    evaluation.notes += job.selection.notes
    if not settings.checked:
        files = {scene.name: scene.sources[0] for scene in scenes if len(scene.sources) == 1}
        remedy = "Score the original files, or add checked=true if people have checked every point."
        check_classifications(evaluation, files, job.preprocessing.label_field, remedy)
    return evaluation


def _score_share(job: _Job, settings: Settings, outputs: Path | None, rank: int, world_size: int) -> bytes:
    """Ranks of a launcher exchange their results, or the error of one. Those that we started return theirs to us."""
    checkpoint, evaluation = _load(job.selection.path, settings)
    write = write_kitti_submission if job.is_kitti else write_scannet_submission

    def submit(name: str, _points: object, result: Any) -> None:
        write(Path(job.folder or "", "submission"), name, result, evaluation.classes)

    failure = None
    try:
        checkpoint.model.to(choose_device(settings.trainer.accelerator))
        add_scenes(
            evaluation,
            checkpoint,
            job.selection.scenes[rank::world_size],
            workers=settings.loader.workers,
            on_scene=submit if settings.submission else None,
            verbose=True,
            outputs=outputs and outputs / checkpoint_hash(job.selection.path),
        )
    except (InputError, OSError) as error:
        if launched().world_size == 1:
            raise
        failure = error
    # A pipe would hand tensors over as shared memory, which is gone when this process ends.
    return pickle.dumps(evaluation.over_ranks(failure) if launched().world_size > 1 else evaluation)


def _as_overrides(settings: Mapping[str, Any]) -> list[str]:
    return [f"{key}={json.dumps(value, default=str)}" for key, value in flatten(settings).items()]
