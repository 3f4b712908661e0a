"""Scalar logging: the figures of steps and the scores of validations."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import psutil
import torch
from lightning.pytorch import Callback

from stratformer.training.run.failures import MEMORY_ADVICE

log = logging.getLogger(__name__)

_GIGABYTE = 1e9
_LOW_MEMORY = 0.05  # of the machine's


def flat_scores(scores: Mapping[str, Any], prefix: str) -> dict[str, float]:
    """Return `prefix/miou`, `prefix_iou/CLASS` and so on, without the undefined ones."""
    flat = {f"{prefix}/{name}": value for name, value in scores.items()}
    flat |= {f"{prefix}_iou/{name}": value for name, value in scores["iou"].items()}
    return {name: value for name, value in flat.items() if isinstance(value, int | float)}


class Monitor(Callback):
    """Pools and logs each validation's scores, and logs the steps' figures as means since the last logged step.

    It comes first, so that other callbacks find all of these in `trainer.callback_metrics`.

    Attributes:
        latest: What the loggers last got for the training steps.
    """

    def __init__(self) -> None:
        self.latest: dict[str, float] = {}
        self._window: dict[str, list[float]] = defaultdict(list)
        self._warned_of_memory = False
        self._started = 0.0

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *arguments: Any) -> None:
        pl_module.checkpoint.scores = {}  # they were those of the weights before this step
        self._started = time.perf_counter()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *arguments: Any) -> None:
        times = {"work": time.perf_counter() - self._started, "wait": trainer.datamodule.wait_seconds}
        for name, value in (pl_module.figures | times).items():
            self._window[name].append(value)
        step, figures = trainer.global_step, self._means()
        due = step % (trainer.log_every_n_steps or math.inf) == 0 or step == trainer.max_steps
        if due or step == 1:
            self.latest = figures = figures | self._speed() | self._memory(pl_module.device)
            self._window.clear()
            for logger in () if due else trainer.loggers:  # Lightning would leave out where the curves start
                logger.log_metrics(figures, step)
        _log(pl_module, figures)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        pl_module.evaluation = pl_module.evaluation.over_ranks()
        scores = pl_module.evaluation.scores()
        pl_module.checkpoint.scores = {name: scores[name] for name in pl_module.evaluation.names}
        _log(pl_module, {f"val/{pl_module.settings.validation.monitor}": math.nan} | flat_scores(scores, "val"))

    def _means(self) -> dict[str, float]:
        window = self._window
        terms = (name for name in window if name not in ("work", "wait", "points", "skipped"))
        means = {f"train/{name}": fmean(window[name]) for name in terms}
        return means | {"train/lr": window["lr"][-1], "train/skipped_steps": sum(window["skipped"])}

    def _speed(self) -> dict[str, float]:
        wait, work, points = (self._window[name] for name in ("wait", "work", "points"))
        return {
            "speed/points_per_second": sum(points) / max(sum(wait) + sum(work), 1e-9),
            "speed/step_seconds": fmean(work),
            "speed/loader_wait_seconds": fmean(wait),
        }

    def _memory(self, device: torch.device) -> dict[str, float]:
        system = psutil.virtual_memory()
        if system.available < _LOW_MEMORY * system.total and not self._warned_of_memory:
            self._warned_of_memory = True  # ahead, because a system that runs out kills the process without a word
            log.warning("Only %.1f GB of memory are left. %s", system.available / _GIGABYTE, MEMORY_ADVICE)
        figures = {"memory/process_gb": psutil.Process().memory_info().rss / _GIGABYTE}
        if device.type == "cuda":
            figures["memory/gpu_peak_gb"] = torch.cuda.max_memory_allocated(device) / _GIGABYTE
            torch.cuda.reset_peak_memory_stats(device)
        return figures


def _log(module: Any, figures: Mapping[str, float]) -> None:
    """Against the number of steps taken, where Lightning would use one less, and with all digits."""
    figures = {**figures, "step": module.global_step, "epoch": module.current_epoch}
    module.log_dict(dict(zip(figures, torch.tensor(list(figures.values()), dtype=torch.float64), strict=True)))
