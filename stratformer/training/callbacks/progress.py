"""Progress on the console: a bar on a terminal, and an occasional line in a log file."""

import sys
import time
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback, Trainer
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from stratformer.training.callbacks.tracking import Monitor
from stratformer.training.run.console import PACKAGE_LOG

_LINES_PER_RUN = 10
_MOST_SECONDS_BETWEEN_LINES = 60


class Progress(Callback):
    """Shows the step, the time left, and the loss and throughput that `monitor` last logged. For rank 0 only."""

    def __init__(self, monitor: Monitor, total_steps: int) -> None:
        self.monitor = monitor
        self.total_steps = total_steps
        self._bar: Any = None
        self._open = ExitStack()

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._first_step = trainer.global_step + 1
        if sys.stderr.isatty():
            bar = tqdm(
                total=self.total_steps, initial=trainer.global_step, unit="step", dynamic_ncols=True, leave=False
            )
            self._bar = self._open.enter_context(bar)
            self._open.enter_context(logging_redirect_tqdm([PACKAGE_LOG]))

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        step, now = trainer.global_step, time.monotonic()
        if self._bar is not None:
            self._bar.set_postfix_str(self._figures(), refresh=False)
            self._bar.update()
            return
        if step == self._first_step:  # it starts workers and may compile, so the estimate leaves it out
            self._started = self._last_line = now
            return
        interval = max(self.total_steps // _LINES_PER_RUN, trainer.log_every_n_steps, 1)  # type: ignore[attr-defined]
        if step % interval == 0 or now - self._last_line > _MOST_SECONDS_BETWEEN_LINES:
            self._last_line = now
            left = (now - self._started) / (step - self._first_step) * (self.total_steps - step)
            PACKAGE_LOG.info(
                "step %d/%d: %s, %s left", step, self.total_steps, self._figures(), tqdm.format_interval(left)
            )

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._open.close()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self._open.close()

    def _figures(self) -> str:
        latest = self.monitor.latest
        loss = f"{latest['train/loss']:.3f}" if "train/loss" in latest else "-"
        return f"loss {loss}, {latest.get('speed/points_per_second', 0):,.0f} points/s"
