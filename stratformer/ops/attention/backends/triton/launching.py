"""What every Triton kernel of ours is launched through."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from stratformer.ops.attention.backends.triton.tiles import INTERPRETED


def launch(kernel: Any, grid: tuple[int, ...], *values: Any, like: Tensor, num_warps: int = 4) -> None:
    """Run on the device of `like`; Triton itself takes the current one, wherever the tensors lie."""
    with torch.cuda.device(like.device) if like.is_cuda else nullcontext():
        kernel[grid](*values, num_warps=num_warps)


def runnable(tensor: Tensor) -> Tensor:
    """The interpreter multiplies bfloat16 wrongly, so there it gets float32. Float16 runs the 16-bit code in it."""
    return tensor.float() if INTERPRETED and tensor.dtype == torch.bfloat16 else tensor


def precision(like: Tensor) -> str:
    """Triton's default for float32 is one TF32 product, good to three digits. AMD's matrix units do true float32."""
    return "tf32x3" if like.dtype == torch.float32 and torch.version.hip is None else "ieee"
