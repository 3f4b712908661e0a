"""What all benchmarks share: the workload, timing in turns, peak memory, and the rows they report."""

import multiprocessing
import os
import runpy
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

Result = TypeVar("Result")
STANDARD_ROOM = Path(__file__).resolve().parents[3] / "shared" / "bench" / "room.py"
_TURN_MILLISECONDS, _MOST_CALLS_IN_A_TURN = 1000, 7


@dataclass
class Comparison:
    """Our figure beside a baseline's from the same run. Less is better for both."""

    work: str
    baseline_name: str
    ours: float
    baseline: float
    unit: str  # "ms" or "MB"

    @property
    def gain(self) -> float:
        return self.baseline / self.ours


def format_table(rows: list[Comparison]) -> str:
    lines = ["| work | ours | baseline | its figure | baseline / ours |", "|---|---|---|---|---|"]
    for row in rows:
        ours, baseline = (f"{value:,.{0 if value >= 100 else 1}f} {row.unit}" for value in (row.ours, row.baseline))
        lines.append(f"| {row.work} | {ours} | {row.baseline_name} | {baseline} | {row.gain:.2f} |")
    return "\n".join(lines)


def print_table(rows: list[Comparison]) -> None:
    print(format_table(rows), flush=True)


def room(points: int) -> tuple[torch.Tensor, torch.Tensor]:
    """xyz and rgb, float32 [points, 3]: a furnished room with one point per 4 cm voxel, in random order."""
    if STANDARD_ROOM.exists():
        xyz, rgb = runpy.run_path(str(STANDARD_ROOM))["room"](points)
        return torch.from_numpy(xyz), torch.from_numpy(rgb)
    print(f"{STANDARD_ROOM} is missing: using shelves of the same density instead", file=sys.stderr)
    rng = np.random.default_rng(0)
    side = int(np.ceil(np.sqrt(points / 4)))
    shelf, x, y = np.unravel_index(rng.permutation(points), (4, side, side))
    xyz = np.stack([x, y, 20 * shelf], axis=1) * 0.04 + rng.uniform(0, 0.03, (points, 3))
    return torch.from_numpy(xyz).float(), torch.from_numpy(rng.random((points, 3))).float()


def time_in_turns(work: Mapping[str, Callable[[], object]], rounds: int = 7, warm_up: int = 1) -> dict[str, float]:
    """Median milliseconds of each function. They take turns, so that a slow spell of the machine hits all alike.

    A quick function is repeated within its turn: its first call finds the caches and threads as the last one left them.
    """
    times: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(warm_up + rounds):
        for name, function in work.items():
            turn = [_milliseconds(function)]
            while sum(turn) < _TURN_MILLISECONDS and len(turn) < _MOST_CALLS_IN_A_TURN:
                turn.append(_milliseconds(function))
            times[name].append(statistics.median(turn))
    return {name: statistics.median(values[warm_up:]) for name, values in times.items()}


def in_new_process(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a module-level function in a fresh process, whose peak memory is then its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_threads, torch.get_num_threads(), function, *arguments).result()


def peak_megabytes() -> float:
    """The most memory that this process has held since it started, or since `reset_peak`."""
    status = Path("/proc/self/status")
    if status.exists():
        line = next(line for line in status.read_text().splitlines() if line.startswith("VmHWM"))
        return int(line.split()[1]) * 1024 / 1e6
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset / 1e6
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def reset_peak() -> float:
    """On Linux, forget the peak and the freed memory of the set-up. Returns the figure from which a new peak counts."""
    if os.path.exists("/proc/self/clear_refs"):
        import ctypes

        getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)
        Path("/proc/self/clear_refs").write_text("5")
    return peak_megabytes()


def _milliseconds(function: Callable[[], object]) -> float:
    _wait_for_device()
    start = time.perf_counter()
    function()
    _wait_for_device()
    return 1000 * (time.perf_counter() - start)


def _with_threads(threads: int, function: Callable[..., Result], *arguments: Any) -> Result:
    torch.set_num_threads(threads)
    return function(*arguments)


def _wait_for_device() -> None:
    if torch.cuda.is_available() and torch.cuda.is_initialized():
        torch.cuda.synchronize()
