"""A run's course in optimiser steps: its length, its epochs and when it validates."""

from dataclasses import dataclass

from lightning.pytorch import Trainer

from stratformer.data.sampling.plan import BatchPlan
from stratformer.settings import require
from stratformer.training.settings import Settings

_DEFAULT_VALIDATIONS = 5
_FEWEST_STEPS_BETWEEN = 100


@dataclass(frozen=True)
class Course:
    total_steps: int
    steps_per_epoch: int
    validation_interval: int

    @classmethod
    def of(cls, settings: Settings, plan: BatchPlan, trainer: Trainer) -> "Course":
        """`trainer` gives Lightning's reading of `limit_train_batches`, `overfit_batches` and `fast_dev_run`."""
        loop, validation = settings.loop, settings.validation
        per_epoch, limit = len(plan) // plan.batches_per_step, trainer.limit_train_batches
        per_epoch = min(limit, per_epoch) if isinstance(limit, int) else int(limit * per_epoch)
        require(per_epoch > 0, f"A limit of {limit} on the training batches leaves no step. Raise it.")
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return cls(per_epoch, per_epoch, per_epoch)
        total = loop.max_steps if loop.max_steps not in (None, -1) else (loop.max_epochs or 1) * per_epoch
        assert total is not None
        steps = loop.val_check_interval
        if isinstance(steps, float):
            steps = max(int(steps * per_epoch), 1)
        rounds = min(max(total // _FEWEST_STEPS_BETWEEN, 1), _DEFAULT_VALIDATIONS)
        choices = (steps, (loop.check_val_every_n_epoch or 0) * per_epoch, validation.every_steps)
        interval = next(filter(None, choices), (validation.every_epochs or 0) * per_epoch or -(-total // rounds))
        return cls(total, per_epoch, interval)

    def validates_after(self, step: int) -> bool:
        return step % self.validation_interval == 0 or step == self.total_steps
