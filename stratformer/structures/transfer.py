"""Moving a dataclass of tensors, however nested, to a device or into pinned memory."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch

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
                return type(value)(visit(item) for item in value)
            return move(value) if hasattr(value, "pin_memory") else value

        moved = copy.copy(self)
        vars(moved).update({name: visit(value) for name, value in vars(self).items()})
        return moved
