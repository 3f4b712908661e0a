"""A run's folder: where its files lie, and the guards that keep one run from overwriting another."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from lightning.pytorch.plugins.io import CheckpointIO

from stratformer._files import atomic_path
from stratformer.checkpoint.format import read_checkpoint_file
from stratformer.errors import InputError

_DEFAULT_PARENT = Path("runs")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.facts = path / "run.json"
        self.metrics = path / "metrics.json"
        self.last = path / "checkpoints" / "last.ckpt"
        self.best = path / "checkpoints" / "best.ckpt"

    @classmethod
    def choose(cls, run_dir: str | None, name: str, resume: bool) -> "RunFolder":
        return cls(Path(run_dir) if run_dir else default_folder(name, resume))

    def check(self, resume: bool) -> None:
        """Refuse a folder whose checkpoints this run would replace."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"run_dir {self.path} is a file. Give a folder.")
        if not any(self.last.parent.glob("*.ckpt")) or (resume and self.last.exists()):
            return
        if resume:
            raise InputError(f"{self.last} is missing, so the run cannot be resumed. Choose another run_dir.")
        raise InputError(
            f"{self.path} already holds checkpoints, which are never overwritten. "
            "Choose another run_dir, or add resume=true to continue that run."
        )

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Hold the folder against other runs. The system frees the lock however the process ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=2)
        except Timeout:
            raise InputError(f"Another run is writing to {self.path}. Stop it or choose another run_dir.") from None
        except (NotImplementedError, OSError):
            pass  # some cluster file systems have no locks, and the check below still guards finished checkpoints
        try:
            self.check(resume)
            for leftover in self.last.parent.glob(".*.partial"):
                leftover.unlink()
            yield
        finally:
            lock.release()


def default_folder(name: str, resume: bool) -> Path:
    """Return the first free one of runs/NAME, runs/NAME-2, ..., or, to resume, the last one in use."""
    if "WANDB_RUN_ID" in os.environ:  # the agents of a W&B sweep start runs side by side
        name = f"{name}-{os.environ['WANDB_RUN_ID']}"
    candidates = (_DEFAULT_PARENT / (name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    latest = None
    while (free := next(candidates)).exists():
        latest = free
    return latest if resume and latest else free


class AtomicCheckpointIO(CheckpointIO):
    """Writes a checkpoint whole or not at all, and reads it weights-only."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with atomic_path(path) as partial, partial.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # torch hides a full disk behind an error of its zip writer
                if isinstance(error.__context__, OSError):
                    raise OSError(f"Cannot write {path}: {error.__context__.strerror}.") from error
                raise

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return read_checkpoint_file(path)

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)
