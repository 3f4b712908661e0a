"""The implementations of attention, and the choice among them."""

import os
from types import ModuleType
from typing import NamedTuple

import torch

from stratformer.ops.backends import reference


class Choice(NamedTuple):
    name: str
    reason: str
    module: ModuleType


def choose_backend(name: str, device: torch.device, dtype: torch.dtype) -> Choice:
    """The backend that runs for a request; one asked for by name runs or raises."""
    if name == "auto":
        name = os.environ.get("STRATFORMER_BACKEND") or "auto"
    if name not in ("auto", "reference"):
        raise ValueError(f"unknown backend {name!r}")
    return Choice("reference", "the only backend", reference)
