"""Moving a dataclass of tensors, however nested, to a device, into pinned memory or to another process."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

_Self = TypeVar("_Self", bound="Transferable")


class Transferable:
    """Gives a dataclass the two methods that Lightning and the DataLoader look for on a batch."""

    def to(self: _Self, device: torch.device | str, non_blocking: bool = False) -> _Self:
        """A copy with every tensor on `device`."""
        device = torch.device(device)
        return self._map(lambda member: member.to(device, non_blocking=non_blocking))

    def pin_memory(self: _Self) -> _Self:
        """A copy with every tensor in page-locked memory."""
        return self._map(lambda member: member.pin_memory())

    def _map(self: _Self, move: Callable[[Any], Any]) -> _Self:
        def visit(value: Any) -> Any:
            if isinstance(value, (tuple, list)):
                return getattr(value, "_make", type(value))(map(visit, value))
            if isinstance(value, dict):
                return {key: visit(item) for key, item in value.items()}
            return move(value) if hasattr(value, "pin_memory") else value

        moved = object.__new__(type(self))
        vars(moved).update({name: visit(value) for name, value in vars(self).items()})
        return moved


def pack(value: Any) -> tuple[bytes, list[int], Tensor]:
    """A pickle of `value` without its tensors, their sizes in bytes, and those bytes end to end.

    Each tensor that leaves a loader worker costs a file descriptor and a round trip between the processes.
    """
    stream = io.BytesIO()
    parts: list[Tensor] = []

    class Packer(pickle.Pickler):
        def persistent_id(self, member: Any) -> tuple[int, torch.dtype, tuple[int, ...]] | None:
            if not isinstance(member, Tensor):
                return None
            parts.append(_bytes_of(member.contiguous()))
            return len(parts) - 1, member.dtype, tuple(member.shape)

    Packer(stream).dump(value)
    return stream.getvalue(), [len(part) for part in parts], torch.cat(parts)


def unpack(structure: bytes, sizes: list[int], data: Tensor) -> Any:
    """The inverse of `pack`. Tensors are copied out, so that they are aligned and none is a view of another."""
    parts = data.split(sizes)

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, place: Any) -> Tensor:
            index, dtype, shape = place
            tensor = data.new_empty(shape, dtype=dtype)
            _bytes_of(tensor).copy_(parts[index])
            return tensor

    return Unpacker(io.BytesIO(structure)).load()


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
