"""How a rank's cores are shared between the network and the loader."""

import os

_MOST_WORKERS = 8
_CORES_PER_CPU_WORKER = 4  # a step on the CPU takes several times as long as preparing its batch


def default_workers(cores: int, on_gpu: bool) -> int:
    """On a few cores, a worker would only take turns with the network's threads, so there is none."""
    return min(_MOST_WORKERS, max(1, cores - 1) if on_gpu else cores // _CORES_PER_CPU_WORKER)


def default_threads(cores: int, on_gpu: bool) -> int:
    """The count ignores `loader.workers`: sums round differently on another count, and workers must change no bit."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(asked) if asked.isdecimal() else cores - default_workers(cores, on_gpu))
