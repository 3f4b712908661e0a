"""Filling a model from a state dict that other code wrote."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from stratformer.errors import InputError
from stratformer.models.semantic import SemanticSegmenter
from stratformer.settings import require


class ForeignWeights:
    """A state dict's `tensors` by their names, without the prefix `module.`. Mistakes are told in those names."""

    def __init__(self, state_dict: Mapping[str, Any]) -> None:
        require(
            isinstance(state_dict, Mapping), f"state_dict must map names to tensors, got {type(state_dict).__name__}"
        )
        self.tensors: dict[str, Tensor] = {}
        for name, value in state_dict.items():
            try:
                tensor = value if isinstance(value, Tensor) else torch.tensor(value)
            except (TypeError, ValueError, RuntimeError) as error:
                raise InputError(f"{name} is not a tensor; of a whole checkpoint, pass its 'state_dict'") from error
            self.tensors[str(name).removeprefix("module.")] = tensor

    def shape(self, name: str, ndim: int = 2) -> tuple[int, ...]:
        require(name in self.tensors, f"the weights have no tensor {name}")
        shape = self.tensors[name].shape
        require(len(shape) == ndim, f"{name} has shape {list(shape)}, but should have {ndim} axes")
        return tuple(shape)

    def count(self, pattern: str) -> int:
        """How many numbered parts the names have; one more if there is a gap, which is then reported as missing."""
        numbers = {int(match[1]) for name in self.tensors if (match := re.match(pattern, name))}
        return min(max(numbers, default=-1) + 1, len(numbers) + 1)

    def has(self, pattern: str) -> bool:
        return any(re.search(pattern, name) for name in self.tensors)

    def fill(
        self, model: SemanticSegmenter, their_name: Callable[[str], str], unused: str, table_settings: str
    ) -> SemanticSegmenter:
        """Give a model on the meta device these weights in float32, and return it in evaluation mode.

        Args:
            their_name: of each of the model's tensors.
            unused: a pattern of the names that need no place in the model.
            table_settings: those that decide the length of a position table.
        """
        found = {}
        for name, wanted in model.state_dict().items():
            theirs = their_name(name)
            if name.endswith("num_batches_tracked"):
                self.tensors.setdefault(theirs, torch.tensor(0))
            if (shape := self.shape(theirs, wanted.ndim)) != wanted.shape:
                is_length = theirs.endswith("_table") and shape[1:] == wanted.shape[1:]
                cause = table_settings if is_length else "the other tensors"
                raise InputError(f"{theirs} has shape {list(shape)}, but {cause} imply {list(wanted.shape)}")
            found[name] = self.tensors[theirs]
        placed = set(map(their_name, found))
        if left_over := [name for name in self.tensors if name not in placed and not re.search(unused, name)]:
            raise InputError(f"the model has no place for {left_over[0]} ({len(left_over)} tensors are left over)")
        model.to_empty(device="cpu").load_state_dict(found)
        return model.eval()
