"""The implementations of attention, and the choice among them."""

import importlib
import os
import warnings
from types import ModuleType
from typing import NamedTuple

import torch

from stratformer.errors import InputError
from stratformer.ops.attention.backends.checks import CHECKS

_FUSED = {"cpu": "cpu", "cuda": "triton"}  # by device type; Triton's interpreter runs only when asked for
_FALLBACKS = ("scatter", "reference")
_warned: set[str] = set()


class Choice(NamedTuple):
    name: str
    reason: str
    module: ModuleType


def choose_backend(name: str, device: torch.device, dtype: torch.dtype) -> Choice:
    """The backend that runs for a request. One asked for by name, or by STRATFORMER_BACKEND, runs or raises."""
    request = f"backend={name!r}"
    if name == "auto":
        name = os.environ.get("STRATFORMER_BACKEND") or "auto"
        request = f"STRATFORMER_BACKEND={name}"
    if name == "auto":
        return _best(device, dtype)
    if name not in CHECKS:
        raise InputError(f"{request} is unknown; choose from auto, {', '.join(CHECKS)}")
    if refusal := CHECKS[name](device, dtype):
        raise InputError(f"{request} cannot run: {refusal}")
    return _choice(name, f"asked for by {request}")


def _best(device: torch.device, dtype: torch.dtype) -> Choice:
    fused = _FUSED.get(device.type)
    refusal = None if fused is None else CHECKS[fused](device, dtype)
    if fused is not None and refusal is None:
        return _choice(fused, f"the fused kernel for {device.type} tensors")
    name = next(name for name in _FALLBACKS if CHECKS[name](device, dtype) is None)
    if refusal is None:
        return _choice(name, f"there is no fused kernel for {device.type} tensors")
    reason = f"the {fused} backend cannot run: {refusal}"
    if refusal.remedy is not None and reason not in _warned:
        _warned.add(reason)
        message = f"stratformer falls back to its much slower {name} backend, because {reason}"
        warnings.warn(message, stacklevel=1)
    return _choice(name, reason)


def _choice(name: str, reason: str) -> Choice:
    return Choice(name, reason, importlib.import_module(f"{__name__}.{name}"))
