"""Checks of index and offset tensors, shared by everything that takes them from a user."""

import operator

import torch
from torch import Tensor


def as_count(name: str, value: int) -> int:
    """Return `value` as a non-negative Python integer."""
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if count < 0:
        raise ValueError(f"{name} must not be negative, got {count}")
    return count


def as_integers(name: str, values: Tensor) -> Tensor:
    """Return an int64 copy of a one-dimensional integer tensor, which later edits of the original cannot reach."""
    if not isinstance(values, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(values).__name__}")
    if values.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, got {values.dtype}")
    if values.dim() != 1:
        raise ValueError(f"{name} must have one dimension, got shape {tuple(values.shape)}")
    return values.to(torch.int64, memory_format=torch.contiguous_format, copy=True)


def as_offsets(name: str, offsets: Tensor) -> Tensor:
    """Return checked int64 offsets: one entry more than there are sets, from 0, never falling."""
    offsets = as_integers(name, offsets)
    if len(offsets) == 0 or offsets[0] != 0:
        raise ValueError(f"{name} must start at 0 and have one entry more than there are sets, got {offsets[:4]}")
    falling = (offsets[1:] < offsets[:-1]).nonzero()
    if len(falling):
        at = int(falling[0])
        raise ValueError(f"{name} must never fall, but entry {at + 1} is {offsets[at + 1]} after {offsets[at]}")
    return offsets


def check_range(name: str, index: Tensor, size: int) -> None:
    """Raise unless every entry of `index` is a row of something with `size` rows."""
    if len(index) == 0:
        return
    low, high = (int(bound) for bound in index.aminmax())
    if low < 0 or high >= size:
        raise ValueError(f"{name} holds {low if low < 0 else high}, which is out of range for {size} rows")


def check_same_device(**tensors: Tensor | None) -> None:
    """Raise unless all given tensors are on one device."""
    present = [(name, tensor) for name, tensor in tensors.items() if tensor is not None]
    for name, tensor in present[1:]:
        first_name, first = present[0]
        if tensor.device != first.device:
            raise ValueError(
                f"{name} is on device {tensor.device} but {first_name} is on {first.device}; move them with .to(device)"
            )
