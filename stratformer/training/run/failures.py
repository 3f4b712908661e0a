"""Failures that are no bug but come as a traceback, and failures that must not end a run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from stratformer.errors import InputError

log = logging.getLogger(__name__)

MEMORY_ADVICE = (
    "Lower data.batch_points (trainer.accumulate_grad_batches keeps the size of a step) or data.crop_points, "
    "or turn on activation checkpointing, if the backbone has it."
)
_OUT_OF_MEMORY = f"Training ran out of memory. {MEMORY_ADVICE}"

# All of these are plain RuntimeErrors, so only their text tells them apart.
_EXPLANATIONS = {
    ("DefaultCPUAllocator", "bad_alloc"): _OUT_OF_MEMORY,
    ("shared memory (shm)", "out of shared memory", "killed by signal: Killed"): (
        "A loader worker was killed or ran out of shared memory. Lower loader.workers or data.batch_points; "
        "in a container, also raise the size of /dev/shm."
    ),
    ("Connection closed by peer", "Connection reset by peer"): (
        "Another rank or a loader worker stopped. Its own message, if it left one, says why."
    ),
    ("InvalidCxxCompiler",): "compile=true needs a C++ compiler. Install one, or set compile=false.",
}


@contextmanager
def explain_failures() -> Iterator[None]:
    """Raise a known failure as an `InputError` that names the remedy. Any other passes unchanged."""
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise InputError(_OUT_OF_MEMORY) from error
    except RuntimeError as error:
        for signs, explanation in _EXPLANATIONS.items():
            if any(sign in f"{error} {error.__cause__}" for sign in signs):
                raise InputError(explanation) from error
        raise


class Guard:
    """Turns failures into warnings, one per kind of work. `guard(work)` is a context manager and a decorator."""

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
