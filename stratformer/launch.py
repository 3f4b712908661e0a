"""Which launcher started this process and as which rank, and the ranks that a command starts itself."""

import multiprocessing
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from stratformer._files import handling
from stratformer.errors import InputError

Result = TypeVar("Result")

_SECONDS_TO_LEAVE = 20  # for the other ranks, once one has failed


@dataclass(frozen=True)
class Launch:
    """This process's place among the ranks. `per_node` is the most ranks on one machine."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    per_node: int = 1

    @property
    def nodes(self) -> int:
        return -(-self.world_size // self.per_node)

    def gpu(self, visible: int) -> int:
        """The index of this rank's GPU. With `--gpus-per-task=1`, each rank sees only its own."""
        return self.local_rank % visible


def launched() -> Launch:
    """Read what torchrun or srun has set, or plain RANK and WORLD_SIZE. Anything else is a single process."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        rank, size = _number("RANK"), _number("WORLD_SIZE")
        local, per_node = _number("LOCAL_RANK", rank), _number("LOCAL_WORLD_SIZE", size)
    elif "SLURM_PROCID" in os.environ and "SLURM_STEP_NUM_TASKS" in os.environ:
        # Only srun makes a step. A batch script has SLURM_NTASKS too, but is one process.
        rank, size = _number("SLURM_PROCID"), _number("SLURM_STEP_NUM_TASKS")
        local, per_node = _number("SLURM_LOCALID", rank), -(-size // max(_number("SLURM_STEP_NUM_NODES", 1), 1))
    else:
        return Launch(local_rank=_number("LOCAL_RANK", 0))
    if rank >= size:
        raise InputError(f"The launcher's variables name rank {rank} of {size}, which is no rank. Ranks count from 0.")
    return Launch(rank, size, local, max(per_node, local + 1))


def cores() -> int:
    """This rank's share of the physical cores, within the process's affinity and its container's quota."""
    import joblib

    available, ranks = joblib.cpu_count(only_physical_cores=True), launched().per_node
    if ranks > 1 and "RANK" not in os.environ and "SLURM_CPUS_PER_TASK" in os.environ:
        return min(_number("SLURM_CPUS_PER_TASK"), available)  # already this task's own
    return max(1, available // ranks)


@contextmanager
def process_group(backend: str = "gloo") -> Iterator[bool]:
    """Connect the ranks of a launcher, if there are any, and say whether this is the first."""
    import torch.distributed as dist

    launch = launched()
    with ExitStack() as cleanup:
        if launch.world_size > 1 and not dist.is_initialized():
            _agree_on_an_address(launch)
            # A rank with little to prepare or to score may wait long for the others.
            dist.init_process_group(backend, rank=launch.rank, world_size=launch.world_size, timeout=timedelta(days=2))
            cleanup.callback(dist.destroy_process_group)
        yield launch.rank == 0


def run_ranks(work: Callable[[int, int], Result], devices: int) -> list[Result]:
    """The results of the picklable `work(rank, world_size)` in `devices` processes, or of a launched rank alone.

    The first error of a rank is raised here. A stop signal is passed on, and the ranks get the time to act on it.
    """
    if not isinstance(devices, int) or devices < 1:
        raise InputError(f"The number of devices must be 1 or more, not {devices!r}.")
    launch = launched()
    if launch.world_size > 1 or devices == 1:
        return [work(launch.rank, launch.world_size)]
    context, ranks, patience = multiprocessing.get_context("spawn"), {}, None
    with handling([signal.SIGTERM], lambda number, _: sys.exit(128 + number)), ExitStack() as cleanup:
        try:
            for rank in range(devices):
                answer, reply = context.Pipe(duplex=False)
                process = context.Process(target=_as_rank, args=(work, rank, devices, reply))
                process.start()
                ranks[answer] = process
                cleanup.callback(process.kill)
                reply.close()
            return _collect(list(ranks))
        except BaseException as error:
            patience = _SECONDS_TO_LEAVE if isinstance(error, Exception) else None
            for answer, process in ranks.items():
                answer.close()
                process.terminate()
            raise
        finally:
            for process in ranks.values():
                process.join(patience)


def end_with_parent(timeout: float | None = None) -> None:
    """End this child process when its parent has gone, or after `timeout` seconds.

    The children of a killed command would otherwise go on writing, and then hold their GPUs and locks for ever.
    """

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join(timeout)
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _number(name: str, default: int = 0) -> int:
    text = os.environ.get(name, str(default))
    if not text.isdecimal():
        raise InputError(f"{name}={text} names no rank: it must be a whole number.")
    return int(text)


def _agree_on_an_address(launch: Launch) -> None:
    if "RANK" not in os.environ:
        nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST", "")
        first = re.sub(r"\[(\d+).*?\]", r"\1", nodes).partition(",")[0]  # gpu[03-05,09],cpu1 starts with gpu03
        os.environ.setdefault("MASTER_ADDR", first if launch.nodes > 1 else "127.0.0.1")
        # Steps that share a machine need a port each.
        port = 15000 + (_number("SLURM_JOB_ID") + 1009 * _number("SLURM_STEP_ID")) % 15000
        os.environ.setdefault("MASTER_PORT", str(port))
    if not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")):
        raise InputError(
            f"This is rank {launch.rank} of {launch.world_size}, but MASTER_ADDR or MASTER_PORT is unset. Set both, or "
            f"use `torchrun --nproc-per-node={launch.per_node} -m stratformer ...`."
        )


def _collect(answers: list[Any]) -> list[Any]:
    results: dict[Any, Any] = {}
    stopped = set()
    while waiting := [answer for answer in answers if answer not in results]:
        for answer in wait(waiting):
            try:
                results[answer], trace = answer.recv()  # type: ignore[union-attr, call-arg]
            except EOFError:
                raise ChildProcessError(
                    f"One of the {len(answers)} processes was killed or crashed. If memory ran out, use fewer devices."
                ) from None
            if trace and isinstance(results[answer], Exception):
                raise results[answer] from ChildProcessError(trace)
            if trace:  # by a signal, on which the others may still be acting
                stopped.add(answer)
    if stopped:
        raise results[min(stopped, key=answers.index)]
    return [results[answer] for answer in answers]


def _as_rank(work: Callable[[int, int], Any], rank: int, world_size: int, reply: Connection) -> None:
    import torch

    end_with_parent()
    multiprocessing.set_start_method(None, force=True)  # loader workers need not be spawned because this process was
    os.environ["LOCAL_RANK"] = str(rank)  # it picks the GPU
    torch.set_num_threads(max(1, torch.get_num_threads() // world_size))
    try:
        outcome = work(rank, world_size), ""
    except BaseException as error:
        outcome = error, traceback.format_exc()
    with suppress(BrokenPipeError):  # the parent has an error already
        reply.send(outcome)
