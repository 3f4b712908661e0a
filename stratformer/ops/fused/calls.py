"""What the compiled layers share: when they run, and how their arguments reach the library."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from stratformer.ops import native


class _Neighbourhoods(ctypes.Structure):
    _fields_ = (
        ("rows", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("targets", "k", "sources", "channels")),
    )


def _library_loads() -> bool:
    return native.available()


# What `torch.compiler.assume_constant_result` does, without its import of the compiler.
_library_loads._dynamo_marked_constant = True  # type: ignore[attr-defined]


def runs_compiled(*tensors: Tensor | None) -> bool:
    """Whether the kernels can take these tensors. Plain torch takes other devices and float64."""
    return _library_loads() and all(x is None or (x.is_cpu and x.dtype != torch.float64) for x in tensors)


def check_shape(name: str, tensor: Tensor | None, *shape: int) -> None:
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")


def call(name: str, *arguments: Any) -> None:
    """Call a kernel on torch's threads, with contiguous tensors."""
    dense = [value.contiguous() if isinstance(value, Tensor) else value for value in arguments]
    native.call(name, *dense, torch.get_num_threads())


def call_with_neighbours(name: str, rows: Tensor, source_shape: tuple[int, ...], *arguments: Any) -> None:
    """Call a kernel whose first argument is the lists `rows` [targets, k] into features of `source_shape`."""
    rows = rows.int().contiguous()
    call(name, _Neighbourhoods(rows.data_ptr(), *rows.shape, *source_shape), *arguments)
