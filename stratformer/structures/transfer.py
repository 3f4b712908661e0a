"""Moving a dataclass of tensors, however nested, to a device, into pinned memory or to another process."""

import io
import pickle
import sys
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self


class Transferable:
    """Gives a dataclass the two methods that Lightning and the DataLoader look for on a batch."""

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        """A copy with every tensor on `device`."""
        return self._map(lambda member: member.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        """A copy with every tensor in page-locked memory."""
        return self._map(lambda part: part if isinstance(part, Tensor) and not part.numel() else part.pin_memory())

    def _map(self, move: Callable[[Any], Any]) -> Self:
        def visit(value: Any) -> Any:
            if isinstance(value, (tuple, list)):
                return getattr(value, "_make", type(value))(map(visit, value))
            if isinstance(value, dict):
                return {key: visit(item) for key, item in value.items()}
            if hasattr(value, "pin_memory"):
                return move(value)
            return Transferable._map(value, move) if is_dataclass(type(value)) and hasattr(value, "__dict__") else value

        moved = object.__new__(type(self))
        vars(moved).update({name: visit(value) for name, value in vars(self).items()})
        return moved


class Geometry(Transferable):
    """The base of a backbone's geometry: it leaves a loader worker in one piece, and compiles for any size."""

    def __post_init__(self) -> None:
        _mark_lengths_dynamic(self)

    def __getstate__(self) -> tuple[bytes, list[int], Tensor]:
        return _pack(vars(self))

    def __setstate__(self, state: tuple[bytes, list[int], Tensor]) -> None:
        vars(self).update(_unpack(*state))
        _mark_lengths_dynamic(self)

    def _map(self, move: Callable[[Any], Any]) -> Self:
        moved = super()._map(move)
        _mark_lengths_dynamic(moved)
        return moved


def _mark_lengths_dynamic(value: Any) -> None:
    """Otherwise torch.compile ties lengths that are equal by chance in one batch, and compiles again for the next."""
    dynamo = sys.modules.get("torch._dynamo")  # Slow to import, and absent only where nothing is compiled.
    if dynamo is None:
        return
    if isinstance(value, Tensor) and value.ndim:
        dynamo.maybe_mark_dynamic(value, 0)
    elif isinstance(value, tuple) or is_dataclass(value):
        for member in value if isinstance(value, tuple) else vars(value).values():
            _mark_lengths_dynamic(member)


def _pack(value: Any) -> tuple[bytes, list[int], Tensor]:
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


def _unpack(structure: bytes, sizes: list[int], data: Tensor) -> Any:
    """The inverse of `_pack`. Tensors are copied out, so that they are aligned and none is a view of another."""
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
