"""A run's folder: where its files lie, and the guards that keep a run from overwriting anything."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from stratformer._files import check_folder
from stratformer.errors import InputError
from stratformer.settings import require

_DEFAULT_PARENT = Path("runs")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.facts = self.path / "run.json"
        self.metrics = self.path / "metrics.json"
        self.last = self.path / "checkpoints" / "last.ckpt"
        self.best = self.path / "checkpoints" / "best.ckpt"

    def check(self, resume: bool) -> None:
        """Refuse a folder that cannot be written, or whose files this run would replace."""
        require(self.path.is_dir() or not self.path.exists(), f"run_dir {self.path} is a file. Give a folder.")
        check_folder(self.path)
        if resume and self.last.exists():
            return
        if any(self.last.parent.glob("*.ckpt")):
            require(not resume, f"{self.last} is missing, so the run cannot be resumed. Choose another run_dir.")
            raise InputError(
                f"{self.path} already holds checkpoints, which are never overwritten. "
                "Choose another run_dir, or add resume=true to continue that run."
            )
        if not (self.facts.is_file() and b'"backend"' in self.facts.read_bytes()):  # a run that ended before saving
            for file in (self.config, self.metrics, self.facts):
                require(not file.exists(), f"{file} would be replaced, but no run wrote it. Choose another run_dir.")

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


def default_folder(name: str, resume: bool = False) -> Path:
    """Create the first free one of runs/NAME, runs/NAME-2, ..., or, to resume, return the last one in use."""
    if "WANDB_RUN_ID" in os.environ:  # so that a W&B agent resumes its own run
        name = f"{name}-{os.environ['WANDB_RUN_ID']}"
    check_folder(_DEFAULT_PARENT)
    candidates = (_DEFAULT_PARENT / (name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    if resume and (_DEFAULT_PARENT / name).exists():
        return list(itertools.takewhile(Path.exists, candidates))[-1]
    while True:
        with suppress(FileExistsError):  # creating it is the test, as two runs may start in the same moment
            (folder := next(candidates)).mkdir(parents=True)
            return folder
