"""Hands a prepared run to Lightning."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import Checkpoint, LambdaCallback, ProgressBar

from stratformer.evaluation.tables import score_table
from stratformer.slots import Slot
from stratformer.training.callbacks.checkpointing import BestCheckpoint, Checkpointing
from stratformer.training.callbacks.dashboard import Dashboard
from stratformer.training.callbacks.interruption import StopSignal
from stratformer.training.callbacks.progress import Progress
from stratformer.training.callbacks.tracking import Monitor
from stratformer.training.run.preparation import Run
from stratformer.training.run.resuming import Resumption
from stratformer.training.run.trainer import build_callbacks, build_trainer
from stratformer.training.run.wandb_run import start_loggers
from stratformer.training.settings import FinetuningSettings

log = logging.getLogger(__name__)

_DEMO_PANELS = 2


@dataclass(frozen=True)
class Outcome:
    """A run's val scores, and on rank 0 a `summary` of them to print."""

    scores: dict[str, Any]
    summary: str


def fit(run: Run, cleanup: ExitStack) -> Outcome:
    settings, course, checkpoint = run.settings, run.course, run.checkpoint
    _describe(run)
    if gentle := checkpoint.run.get("finetuning"):
        settings = settings.finetuned(FinetuningSettings(**gentle))
        log.info("Fine-tuning at a peak rate of %g. optimizer.lr sets another.", settings.groups.lr)
    module = Slot("module").build(settings.config["module"], checkpoint, run.criterion, settings, course.total_steps)
    datamodule = run.loader_class(
        run.samples, run.plan, checkpoint.model.geometry_builder, run.validation.scenes, course, run.loader
    )
    saver = _saver(run, module.evaluation.higher_is_better(settings.validation.monitor))
    trainer = build_trainer(
        settings,
        callbacks=_callbacks(run, saver),
        logger=run.writes and start_loggers(settings, run.folder.path, run.facts, cleanup),
        default_root_dir=run.folder.path.absolute(),
        # Lightning would call no hook of a run that was killed in its last validation. `Checkpointing` corrects this.
        max_steps=course.total_steps + (run.resumed_step == course.total_steps),
        max_epochs=-(-course.total_steps // course.steps_per_epoch),
        val_check_interval=course.validation_interval,
    )
    if run.resumed_step is not None:
        trainer.ckpt_path = run.folder.last
    trainer.fit(module, datamodule=datamodule)
    if not run.writes:
        table = score_table(module.evaluation.to_dict("val", None))
        return Outcome(module.evaluation.scores(), table * trainer.is_global_zero)
    summary = f"Validation scores of {saver.reported} (step {saver.best_step}):\n\n{saver.table}\n\n"
    summary += f"They are also in {run.folder.metrics}"
    if saver.best_step == 0:
        summary += "\nTraining did not improve on the starting weights. Try a lower optimizer.lr, or more steps."
    if trainer.global_step < course.total_steps:
        summary += f"\nThe run ended at step {trainer.global_step} of {course.total_steps}; resume=true continues it."
    return Outcome(saver.scores, summary * trainer.is_global_zero)


def _saver(run: Run, higher_is_better: bool) -> Checkpointing:
    chosen, notes = run.settings.validation, [run.validation.note]
    report = chosen.report or ("last" if run.data.dataset.val_is_test else "best")
    best = BestCheckpoint(run.folder, chosen.monitor, higher_is_better) if report == "best" else None
    if not (isinstance(limit := run.trainer.limit_val_batches, float) and limit == 1):
        notes.append(f"Validation is limited to the first scenes (limit_val_batches={limit}).")
    if note := " ".join(filter(None, notes)):
        log.info("%s", note)
    at_start = run.starts_trained or run.resumed_step is not None
    return Checkpointing(run.folder, run.settings, run.course, StopSignal(), best, note or None, at_start)


def _callbacks(run: Run, saver: Checkpointing) -> list[Callback]:
    settings, monitor = run.settings, Monitor()
    users = build_callbacks(settings.config, run.folder.last.parent)
    # Lightning's launcher sets a thread count of its own.
    ours: list[Callback] = [monitor, LambdaCallback(on_fit_start=lambda *_: torch.set_num_threads(run.threads))]
    own_bar = any(isinstance(callback, ProgressBar) for callback in users)
    if settings.loop.enable_progress_bar and run.trainer.is_global_zero and not own_bar:
        ours.append(Progress(monitor, run.course.total_steps))
    if not run.writes:
        return [*ours, *(callback for callback in users if not isinstance(callback, Checkpoint))]
    if wandb := settings.wandb:
        data = settings.config["data"]
        generated = run.data.config["dataset"].get("kind") == "demo" and data.get("root") is None
        count = _DEMO_PANELS * generated if wandb.panel_scenes is None else wandb.panel_scenes
        shown = [scene.name for scene in run.validation.scenes[:count]]
        ours.append(Dashboard(shown, wandb.panel_points, saver.reported if wandb.upload_best else None))
    resumption = Resumption(run.identity, run.course, run.folder.metrics)
    return [saver.stop, resumption, *ours, *filter(None, [saver.best]), *users, saver]


def _describe(run: Run) -> None:
    facts, model, course = run.facts, run.checkpoint.model, run.course
    parameters = sum(parameter.numel() for parameter in model.parameters())
    log.info(
        f"Training a {type(model).__name__} of {parameters:,} parameters for {course.total_steps:,} steps "
        f"({course.total_steps / course.steps_per_epoch:,.1f} epochs)"
        f"{f' into {run.folder.path}' if run.writes else ', writing nothing'}\n"
        f"attention backend: {facts['backend']}; device: {facts['ranks']} x {facts['device']}; "
        f"precision: {run.trainer.precision}; threads: {run.threads}; loader workers: {run.loader.workers}"
    )
    if run.settings.run.compile:
        log.info("The first step compiles the model, which can take minutes.")
