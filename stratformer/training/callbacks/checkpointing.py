"""When a run validates and saves, in an order that lets it be killed at any moment."""

import logging
from typing import Any

from lightning.pytorch import Callback, Trainer

from stratformer.data.points import Points
from stratformer.data.sampling.validation import Validation
from stratformer.evaluation.scenes import evaluate_scenes
from stratformer.evaluation.scores import Evaluation
from stratformer.inference.tiles.voting import Segmentation
from stratformer.training.callbacks.interruption import Interrupted, StopSignal
from stratformer.training.callbacks.panels import SceneView
from stratformer.training.callbacks.tracking import Guard
from stratformer.training.ranks import gather_lists, share_buffers
from stratformer.training.run.folder import RunFolder
from stratformer.training.settings import Settings

log = logging.getLogger(__name__)

SEMANTIC_SCORES = ("miou", "macc", "oa")
INSTANCE_SCORES = ("ap", "ap50", "ap25", "pq", "object_f1")

_DEFAULT_VALIDATIONS = 5
_FEWEST_STEPS_BETWEEN = 100
_SCENE_PANEL_ROUNDS = 5


class Checkpointing(Callback):
    """Validates on a schedule of steps and at the end, and writes last.ckpt, best.ckpt and metrics.json.

    Validation is `stratformer evaluate`'s own loop over scenes, so it is called from here and not from Lightning's
    loop over batches. Other callbacks still get `on_validation_start` and `on_validation_end`.

    last.ckpt is written before a validation, and again once the validation's files are in place. A run that is killed
    in between repeats the validation when it resumes. This must be the last callback.
    """

    def __init__(
        self,
        folder: RunFolder,
        validation: Validation,
        settings: Settings,
        total_steps: int,
        steps_per_epoch: int,
        stop: StopSignal,
    ) -> None:
        self.folder = folder
        self.validation = validation
        self.settings = settings
        self.total_steps = total_steps
        self.stop = stop
        self.interval = _validation_interval(settings, total_steps, steps_per_epoch)
        self.validated_step = 0
        self.best_step: int | None = None
        self.best_score: float | None = None
        self.table = ""  # of the validation that metrics.json holds
        self._guard = Guard()

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("validated_step", "best_step", "best_score", "table")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        # Set only now: Lightning would skip every hook of a run that was killed in its final validation.
        trainer.fit_loop.epoch_loop.max_steps = self.total_steps
        if self._is_due(trainer.global_step):
            self._validate(trainer, pl_module)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        step, every = trainer.global_step, self.settings.run.checkpoint_every_steps
        signal = self.stop.agreed(trainer)
        if signal or self._is_due(step) or (every and step % every == 0):
            trainer.save_checkpoint(self.folder.last, weights_only=False)
        if signal:
            log.warning("Stopped at step %d and saved %s. Add resume=true to continue.", step, self.folder.last)
            # Lightning kills rank 0 if another rank fails, which would cut its loggers short.
            raise Interrupted(128 + signal if trainer.is_global_zero else 0)
        if self._is_due(step):
            self._validate(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self.validated_step != trainer.global_step:  # a callback or trainer.max_time ended the run early
            trainer.save_checkpoint(self.folder.last, weights_only=False)
            self._validate(trainer, pl_module)

    def _is_due(self, step: int) -> bool:
        return step != self.validated_step and (step % self.interval == 0 or step == self.total_steps)

    def _validate(self, trainer: Trainer, pl_module: Any) -> None:
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            callback.on_validation_start(trainer, pl_module)
        pl_module.evaluation, pl_module.views = self._evaluate(trainer, pl_module)
        self._record(trainer, pl_module.evaluation)
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            callback.on_validation_end(trainer, pl_module)
        trainer.save_checkpoint(self.folder.last, weights_only=False)

    def _evaluate(self, trainer: Trainer, pl_module: Any) -> tuple[Evaluation, list[SceneView]]:
        shown, views = self._scenes_to_show(trainer.global_step), []

        def keep_view(name: str, points: Points, segmentation: Segmentation) -> None:
            if name in shown and self.settings.wandb and len(points):
                with self._guard("Sampling a scene for W&B"):
                    views.append(SceneView.sample(name, points, segmentation, self.settings.wandb.panel_points))

        share_buffers(pl_module.model)
        evaluation = evaluate_scenes(
            pl_module.checkpoint,
            self.validation.scenes,
            rank=trainer.global_rank,
            world_size=trainer.world_size,
            on_scene=keep_view,
        )
        return evaluation, sorted(gather_lists(views), key=lambda view: shown.index(view.name))

    def _scenes_to_show(self, step: int) -> list[str]:
        """Return the same scenes each time, but only a few times a run, as 3D panels take megabytes."""
        before, now = (_SCENE_PANEL_ROUNDS * at // self.total_steps for at in (self.validated_step, step))
        if self.settings.wandb is None or (before == now and self.validated_step):
            return []
        return [scene.name for scene in self.validation.scenes[: self.settings.wandb.panel_scenes]]

    def _record(self, trainer: Trainer, evaluation: Evaluation) -> None:
        scores, step = evaluation.scores(), trainer.global_step
        score = scores[self.settings.validation.monitor]
        improved = self.best_step is None or (
            score is not None and (self.best_score is None or score >= self.best_score)
        )
        reported = self.folder.last if self.settings.validation.report == "last" else self.folder.best
        rewrite = improved or reported == self.folder.last
        if rewrite:
            self.table = evaluation.table()
        self.validated_step = step
        if improved:
            self.best_step, self.best_score = step, score
            trainer.save_checkpoint(self.folder.best, weights_only=False)
        if rewrite and trainer.is_global_zero:
            evaluation.write(self.folder.metrics, split="val", checkpoint=str(reported), note=self.validation.note)
        headline = dict.fromkeys((self.settings.validation.monitor, "miou", "ap", "pq", "object_f1"))
        figures = ", ".join(f"{name} {scores[name]:.3f}" for name in headline if scores.get(name) is not None)
        log.info("validation at step %d: %s%s", step, figures or "no score is defined", " (best)" if improved else "")


def _validation_interval(settings: Settings, total_steps: int, steps_per_epoch: int) -> int:
    if settings.validation.every_steps:
        return settings.validation.every_steps
    if settings.validation.every_epochs:
        return settings.validation.every_epochs * steps_per_epoch
    rounds = min(max(total_steps // _FEWEST_STEPS_BETWEEN, 1), _DEFAULT_VALIDATIONS)
    return -(-total_steps // rounds)
