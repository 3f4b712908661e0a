"""When a run saves, in an order that lets it be killed at any moment."""

import logging
import time
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from torch import Tensor

from stratformer.evaluation.scores import write_metrics
from stratformer.evaluation.tables import score_table
from stratformer.training.callbacks.interruption import Interrupted, StopSignal
from stratformer.training.course import Course
from stratformer.training.run.folder import RunFolder
from stratformer.training.settings import Settings

log = logging.getLogger(__name__)


class BestCheckpoint(ModelCheckpoint):
    """Keeps best.ckpt. Of equal or undefined scores the later wins, and the starting weights may be the best."""

    def __init__(self, folder: RunFolder, score: str, higher_is_better: bool) -> None:
        super().__init__(
            folder.best.parent.absolute(),
            folder.best.stem,
            monitor=f"val/{score}",
            mode="max" if higher_is_better else "min",
            save_on_train_epoch_end=False,
            enable_version_counter=False,
        )
        self._last_global_step_saved = -1
        self.improved = False

    def check_monitor_top_k(self, trainer: Trainer, current: Tensor | None = None) -> bool:
        best = self.best_model_score  # infinite while the score is undefined
        tied = best is not None and bool(current == best or best.isinf())
        self.improved = super().check_monitor_top_k(trainer, current) or tied
        return self.improved


class Checkpointing(Checkpoint):
    """Writes last.ckpt and metrics.json, and sees to it that no validation is left out. It must be the last callback.

    last.ckpt is written before a validation, and again once the validation's files are in place. A run that is killed
    in between repeats the validation when it resumes.

    Args:
        best: None if the last checkpoint is the one to report.
        note: For metrics.json.
        at_start: Whether the weights that the run starts or resumes with are validated, if that is due.

    Attributes:
        best_step, scores, table: Of the validation that metrics.json holds.
    """

    def __init__(
        self,
        folder: RunFolder,
        settings: Settings,
        course: Course,
        stop: StopSignal,
        best: BestCheckpoint | None,
        note: str | None,
        at_start: bool,
    ) -> None:
        self.folder, self.settings, self.course, self.stop = folder, settings, course, stop
        self.best, self.note, self.at_start = best, note, at_start
        self.reported = folder.best if best else folder.last
        self.validated_step = self.best_step = -1
        self.scores: dict[str, Any] = {}
        self.table = ""
        self._saved_at = 0.0

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("validated_step", "best_step", "scores", "table")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._saved_at = time.monotonic()
        trainer.fit_loop.epoch_loop.max_steps = self.course.total_steps
        if self.at_start and self.course.validates_after(trainer.global_step):
            self._catch_up(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *arguments: Any) -> None:
        step, run = trainer.global_step, self.settings.run
        trainer.should_stop |= step == self.course.total_steps  # on which Lightning validates, whatever the interval
        late = time.monotonic() - self._saved_at > 60 * (run.checkpoint_every_minutes or float("inf"))
        signal, late = self.stop.agreed(late)
        scheduled = step % (run.checkpoint_every_steps or self.course.total_steps) == 0
        if signal or late or scheduled or trainer.should_stop or self.course.validates_after(step):
            self._save(trainer)
        if signal:
            log.warning("Stopped at step %d and saved %s. Add resume=true to continue.", step, self.folder.last)
            # A launcher kills rank 0 if another rank fails, which would cut its loggers short.
            raise Interrupted(128 + signal if trainer.is_global_zero else 0)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        evaluation, scores, self.validated_step = pl_module.evaluation, pl_module.checkpoint.scores, trainer.global_step
        if self.best is None or self.best.improved:
            metrics = evaluation.to_dict("val", self.reported, self.note)
            self.best_step, self.scores, self.table = self.validated_step, evaluation.scores(), score_table(metrics)
            if trainer.is_global_zero:
                write_metrics(self.folder.metrics, metrics)
        self._save(trainer)
        headline = dict.fromkeys((self.settings.validation.monitor, "miou", "ap", "pq", "object_f1"))
        figures = ", ".join(f"{name} {scores[name]:.3f}" for name in headline if scores.get(name) is not None)
        verdict = " (best)" if self.best and self.best.improved else ""
        log.info("validation at step %d: %s%s", self.validated_step, figures or "no score is defined", verdict)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._catch_up(trainer)  # a callback may have ended the run between two epochs

    def _catch_up(self, trainer: Trainer) -> None:
        """Run Lightning's validation loop, which by itself follows only a training step."""
        if self.validated_step != trainer.global_step:
            self._save(trainer)
            loop, trainer.validating = trainer.fit_loop.epoch_loop.val_loop, True
            loop.run()
            loop._has_run, trainer.training = False, True  # or a resumed epoch would count as finished

    def _save(self, trainer: Trainer) -> None:
        trainer.save_checkpoint(self.folder.last, weights_only=False)
        self._saved_at = time.monotonic()
