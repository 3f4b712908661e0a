"""Uninitialised results for the compiled kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_LARGE = 2**18  # elements
_CACHE_LINE = 64  # bytes


def empty_result(like: Tensor, shape: Sequence[int]) -> Tensor:
    """`like.new_empty(shape)`, from NumPy's allocator if it is a large float32 tensor on the CPU.

    glibc rarely reuses a freed block for an aligned request of the same size, which is all that torch makes, so the
    heap of a training step grows by hundreds of megabytes. NumPy's plain requests do fit, and it asks for huge pages.
    """
    if type(like) is not Tensor or not like.is_cpu or like.dtype != torch.float32 or math.prod(shape) < _LARGE:
        return like.new_empty(shape)
    size = 4 * math.prod(shape)
    block = np.empty(size + _CACHE_LINE, dtype=np.uint8)
    start = -block.ctypes.data % _CACHE_LINE
    return torch.from_numpy(block[start : start + size].view(np.float32).reshape(tuple(shape)))
