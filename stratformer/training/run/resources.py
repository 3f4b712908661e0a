"""How a rank's cores are shared between the network and the loader."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch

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


def _container_quota() -> int | None:
    with suppress(OSError, ValueError):  # no cgroup, or the quota is "max"
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    return None
