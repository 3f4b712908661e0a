"""Loads the compiled library for this processor and calls its C functions."""

import ctypes
import functools
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch  # Before the library, so that both share one OpenMP runtime.

ISAS = ("portable", "avx2", "avx512")
_FOLDER = Path(__file__).parent / "_lib"
_OUT_OF_MEMORY = 1


@functools.cache
def _load(isa: str) -> ctypes.CDLL:
    library = ctypes.CDLL(str(_FOLDER / f"kernels_{isa}.so"))
    library.sf_last_error.restype = ctypes.c_char_p
    return library


@functools.cache
def supported_isas() -> tuple[str, ...]:
    """The instruction sets that were built and that this processor runs, slowest first."""
    try:
        return ISAS[: _load("portable").sf_best_isa() + 1]
    except OSError:
        return ()


def available() -> bool:
    return bool(supported_isas())


def isa() -> str:
    """The instruction set in use: STRATFORMER_CPU_ISA, or the best."""
    chosen = os.environ.get("STRATFORMER_CPU_ISA") or supported_isas()[-1]
    if chosen not in supported_isas():
        raise ValueError(f"STRATFORMER_CPU_ISA={chosen} cannot run here; choose from {', '.join(supported_isas())}")
    return chosen


def call(name: str, *arguments: Any) -> None:
    """Call a C function. Tensors, arrays, structures and None go as pointers, ints as int64, floats as double."""
    library = _load(isa())
    status = getattr(library, name)(*map(_to_c, arguments))
    if status:
        raise (MemoryError if status == _OUT_OF_MEMORY else ValueError)(library.sf_last_error().decode())


def _to_c(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return ctypes.c_void_p(value.data_ptr())
    if isinstance(value, np.ndarray):
        return ctypes.c_void_p(value.ctypes.data)
    if isinstance(value, ctypes.Structure):
        return ctypes.byref(value)
    if isinstance(value, float | np.floating):
        return ctypes.c_double(float(value))
    return None if value is None else ctypes.c_int64(int(value))
