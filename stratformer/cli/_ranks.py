"""Shares the work of `evaluate` and `predict` among processes, whether a launcher started them or we do."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from stratformer.errors import InputError

Result = TypeVar("Result")

# The step's count, unlike SLURM_NTASKS, is not set in a batch script that runs one process without srun.
_LAUNCHERS = (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"))


def launched_rank() -> tuple[int, int]:
    """This process's rank and the number of ranks, as torchrun or srun set them; otherwise (0, 1)."""
    for rank_name, size_name in _LAUNCHERS:
        if rank_name in os.environ and size_name in os.environ:
            rank, size = os.environ[rank_name], os.environ[size_name]
            if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
                raise InputError(f"{rank_name}={rank} and {size_name}={size} name no rank. Ranks count from 0.")
            return int(rank), int(size)
    return 0, 1


@contextmanager
def process_group() -> Iterator[bool]:
    """Connect the ranks of a launcher, if there are any, and say whether this is the first."""
    rank, world_size = launched_rank()
    if world_size == 1:
        yield True
        return
    if "SLURM_PROCID" in os.environ:
        from lightning.fabric.plugins.environments import SLURMEnvironment  # here, because it is slow to import

        slurm = SLURMEnvironment(auto_requeue=False)
        os.environ.update(MASTER_ADDR=slurm.main_address, MASTER_PORT=str(slurm.main_port))
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise InputError(f"This is rank {rank} of {world_size}, but MASTER_ADDR or MASTER_PORT is unset. Use torchrun.")
    # Only counts travel, so gloo serves GPUs too. A rank without scenes may wait long for the others.
    dist.init_process_group("gloo", rank=rank, world_size=world_size, timeout=timedelta(days=2))
    try:
        yield rank == 0
    finally:
        dist.destroy_process_group()


def run_ranks(work: Callable[[int, int], Result], devices: int) -> list[Result]:
    """The results of the picklable `work(rank, world_size)` in `devices` processes, or of a launched rank alone."""
    if not isinstance(devices, int) or devices < 1:
        raise InputError(f"The number of devices must be 1 or more, not {devices!r}.")
    rank, world_size = launched_rank()
    if world_size > 1 or devices == 1:
        return [work(rank, world_size)]
    threads = max(1, torch.get_num_threads() // devices)
    with ProcessPoolExecutor(devices, multiprocessing.get_context("spawn"), _end_with_parent) as pool:
        futures = [pool.submit(_as_rank, work, rank, devices, threads) for rank in range(devices)]
        try:
            return [future.result() for future in futures]
        except BrokenProcessPool as error:
            raise ChildProcessError(
                f"One of the {devices} processes was killed or crashed. If memory ran out, use fewer devices."
            ) from error


def _end_with_parent() -> None:
    """Otherwise the ranks of a killed command would go on writing, and then hold their GPUs for ever."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _as_rank(work: Callable[[int, int], Result], rank: int, world_size: int, threads: int) -> Result:
    os.environ["LOCAL_RANK"] = str(rank)  # It picks the GPU.
    torch.set_num_threads(threads)
    return work(rank, world_size)
