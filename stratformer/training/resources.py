"""How a rank's cores are shared between the network and the loader, and what to do when memory runs out."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from stratformer.errors import InputError

MEMORY_ADVICE = (
    "Lower data.batch_points (trainer.accumulate_grad_batches keeps the size of a step) or data.crop_points, "
    "or set model.backbone.activation_checkpointing=true."
)
_MOST_WORKERS = 8
_CORES_PER_CPU_WORKER = 4  # a step on the CPU takes several times as long as preparing its batch


def cores_per_rank(ranks_on_node: int) -> int:
    """Return this rank's share of the physical cores, within the process's affinity and its container's quota."""
    machine = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    if int(os.environ.get("SLURM_NTASKS", 1)) > 1 and "SLURM_CPUS_PER_TASK" in os.environ:
        return min(int(os.environ["SLURM_CPUS_PER_TASK"]), allowed)  # already this rank's own
    return max(1, min(machine, allowed, _container_quota() or machine) // ranks_on_node)


def default_workers(cores: int, on_gpu: bool) -> int:
    """On a few cores, a worker would only take turns with the network's threads, so there is none."""
    return min(_MOST_WORKERS, max(1, cores - 1) if on_gpu else cores // _CORES_PER_CPU_WORKER)


def default_threads(cores: int, on_gpu: bool) -> int:
    """The count ignores `loader.workers`: sums round differently on another count, and workers must change no bit."""
    if "OMP_NUM_THREADS" in os.environ:
        return torch.get_num_threads()
    return max(1, cores - default_workers(cores, on_gpu))


@contextmanager
def explain_out_of_memory() -> Iterator[None]:
    """Replace each form that a lack of memory takes with a message that names the settings to lower."""
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise InputError(f"Training ran out of memory. {MEMORY_ADVICE}") from error
    except RuntimeError as error:
        # Only the GPU allocators have an error type of their own.
        text = str(error)
        if "DefaultCPUAllocator" in text or "bad_alloc" in text:
            raise InputError(f"Training ran out of memory. {MEMORY_ADVICE}") from error
        if "shared memory" in text or ("DataLoader worker" in text and "Killed" in f"{text}{error.__cause__}"):
            raise InputError(
                "A loader worker was killed or ran out of shared memory. Lower loader.workers or data.batch_points; "
                "in a container, also raise the size of /dev/shm."
            ) from error
        raise


def _container_quota() -> int | None:
    with suppress(OSError, ValueError):  # no cgroup, or the quota is "max"
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    return None
