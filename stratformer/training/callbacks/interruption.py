"""Stop between two steps on SIGTERM or Ctrl-C, on all ranks together."""

import signal
import threading
from types import FrameType

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from stratformer.ranks import sum_over_ranks


class Interrupted(SystemExit):
    """The run was told to stop, and last.ckpt holds its latest step. The exit status is the shell's 128 + signal."""


class StopSignal(Callback):
    """Notes a stop signal, for the loop to act on at the end of the step.

    It replaces Lightning's SIGTERM handler, which talks to the other ranks from inside the handler and saves nothing.
    Lightning restores the process's own handlers when training ends.
    """

    def __init__(self) -> None:
        self._received = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._note)
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, self._note)
        if trainer.received_sigterm:
            self._received = signal.SIGTERM

    def agreed(self, wish: bool) -> tuple[int, bool]:
        """Return the signal that any rank has received, or 0, and whether any has the `wish`. All must call this."""
        votes = sum_over_ranks({"stop": torch.tensor(bool(self._received)), "wish": torch.tensor(wish)})
        return (self._received or signal.SIGTERM) if votes["stop"] else 0, bool(votes["wish"])

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._received = number
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C does not wait
