"""Ranks and what they exchange. An exchange works, and does nothing, in a single process."""

import os
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

T = TypeVar("T")


def launched_layout() -> tuple[int, int] | None:
    """Return (processes per node, nodes) if torchrun or srun started this process as one of several."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        ranks = int(os.environ["WORLD_SIZE"])
        nodes = ranks // int(os.environ["LOCAL_WORLD_SIZE"])
    else:  # only srun sets these; a batch script has SLURM_NTASKS too, but is a single process
        ranks, nodes = (int(os.environ.get(f"SLURM_STEP_NUM_{what}", 1)) for what in ("TASKS", "NODES"))
    return (ranks // nodes, nodes) if ranks > 1 else None


def sum_over_ranks(scalars: dict[str, Tensor]) -> dict[str, Tensor]:
    """Add up named scalars in one message. Every rank must pass the same names in the same order."""
    if not _distributed():
        return scalars
    packed = torch.stack([scalar.float() for scalar in scalars.values()])
    dist.all_reduce(packed)
    return dict(zip(scalars, packed, strict=True))


def gather_lists(items: list[T]) -> list[T]:
    """Return all ranks' lists joined in rank order."""
    if not _distributed():
        return items
    lists: list[list[T]] = [[] for _ in range(dist.get_world_size())]
    dist.all_gather_object(lists, items)
    return [item for part in lists for item in part]


def share_buffers(model: nn.Module) -> None:
    """Give every rank the norm statistics of rank 0, which are the ones that a checkpoint stores."""
    if _distributed():
        for buffer in model.buffers():
            dist.broadcast(buffer, src=0)


def _distributed() -> bool:
    return dist.is_available() and dist.is_initialized()
