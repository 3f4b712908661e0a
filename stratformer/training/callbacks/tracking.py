"""Scalar logging: the figures of steps and validations, sent to loggers whose failures never end a run."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import psutil
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger

from stratformer.training.run.failures import MEMORY_ADVICE

log = logging.getLogger(__name__)

_GIGABYTE = 1e9
_LOW_MEMORY = 0.05  # of the machine's


class Guard:
    """Turns failures into warnings, one per kind of work."""

    def __init__(self) -> None:
        self._reported: set[str] = set()

    @contextmanager
    def __call__(self, work: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if work not in self._reported:
                self._reported.add(work)
                log.warning("%s failed, and the run goes on without it: %s: %s", work, type(error).__name__, error)


class GuardedLogger(Logger):
    """Passes everything on to a Lightning logger, and survives whatever that raises."""

    def __init__(self, logger: Logger) -> None:
        super().__init__()
        self.logger = logger
        self._guard = Guard()

    @property
    def name(self) -> str:
        return type(self.logger).__name__

    @property
    def version(self) -> int:
        return 0

    @property
    def experiment(self) -> Any:
        with self._guard(self.name):
            return getattr(self.logger, "experiment", None)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        with self._guard(self.name):
            self.logger.log_metrics(dict(metrics), step)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        with self._guard(self.name):
            self.logger.log_hyperparams(params, *args, **kwargs)

    def save(self) -> None:
        with self._guard(self.name):
            self.logger.save()

    def finalize(self, status: str) -> None:
        with self._guard(self.name):
            self.logger.finalize(status)


def flat_scores(scores: Mapping[str, Any], prefix: str) -> dict[str, float]:
    """Return `prefix/miou`, `prefix_iou/CLASS` and so on, without the undefined ones."""
    flat = {f"{prefix}/{name}": value for name, value in scores.items()}
    flat |= {f"{prefix}_iou/{name}": value for name, value in scores["iou"].items()}
    return {name: value for name, value in flat.items() if isinstance(value, float)}


class Monitor(Callback):
    """Logs the means of the steps' figures with throughput, loader wait and memory, and each validation's scores.

    Attributes:
        latest: What was last logged for the training steps.
    """

    def __init__(self, every_steps: int, steps_per_epoch: int) -> None:
        self.every_steps = every_steps
        self.steps_per_epoch = steps_per_epoch
        self.latest: dict[str, float] = {}
        self._window: dict[str, list[float]] = defaultdict(list)
        self._warned_of_memory = False
        self._started = 0.0

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._started = time.perf_counter()
        self._window["wait"].append(self._started - pl_module.idle_since)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._window["work"].append(time.perf_counter() - self._started)
        for name, value in outputs.items():
            self._window[name].append(float(value))
        step = trainer.global_step
        if step % self.every_steps == 0 or step in (1, trainer.max_steps):
            self.latest = {**self._summarise(), **_memory(pl_module.device), "epoch": step / self.steps_per_epoch}
            self._publish(trainer, self.latest)
        self._watch_memory()

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._publish(trainer, flat_scores(pl_module.evaluation.scores(), "val"))

    def _summarise(self) -> dict[str, float]:
        window, self._window = self._window, defaultdict(list)
        wait, work = window.pop("wait"), window.pop("work")
        return {
            "train/lr": window.pop("lr")[-1],
            "train/skipped_steps": sum(window.pop("skipped")),
            "speed/points_per_second": sum(window.pop("points")) / max(sum(wait) + sum(work), 1e-9),
            "speed/step_seconds": fmean(work),
            "speed/loader_wait_seconds": fmean(wait),
            **{f"train/{name}": fmean(values) for name, values in window.items()},
        }

    def _publish(self, trainer: Trainer, figures: dict[str, float]) -> None:
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in figures.items()})
        for logger in trainer.loggers:
            logger.log_metrics(figures, trainer.global_step)

    def _watch_memory(self) -> None:
        """Warn ahead, because a system that runs out of memory kills the process without a word."""
        memory = psutil.virtual_memory()
        if memory.available < _LOW_MEMORY * memory.total and not self._warned_of_memory:
            self._warned_of_memory = True
            log.warning("Only %.1f GB of memory are left. %s", memory.available / _GIGABYTE, MEMORY_ADVICE)


def _memory(device: torch.device) -> dict[str, float]:
    figures = {"memory/process_gb": psutil.Process().memory_info().rss / _GIGABYTE}
    if device.type == "cuda":
        figures["memory/gpu_peak_gb"] = torch.cuda.max_memory_allocated(device) / _GIGABYTE
        torch.cuda.reset_peak_memory_stats(device)
    return figures
