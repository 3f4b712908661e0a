"""What ranks exchange. An exchange works, and does nothing, in a single process."""

from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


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


def _distributed() -> bool:
    return dist.is_available() and dist.is_initialized()
