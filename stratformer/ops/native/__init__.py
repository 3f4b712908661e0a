"""Loads the compiled library for this processor and calls its C functions, or says why it cannot."""

import ctypes
import functools
import os
import struct
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch  # Before the library, so that both share one OpenMP runtime.

from stratformer._build_record import BuildRecord, interface_digest, library_name, read_record, sources_digest
from stratformer.errors import InputError
from stratformer.ops.native.refusals import Refusal

ISAS = ("portable", "avx2", "avx512")
_FOLDER = Path(__file__).parents[1] / "_lib"
_CSRC = Path(__file__).parents[3] / "csrc"  # only in a checkout
_REBUILD = "install stratformer again (in a checkout: pip install -e .)"
_OUT_OF_MEMORY = 1


def build_record() -> BuildRecord | None:
    return read_record(_FOLDER)


def refusal() -> Refusal | None:
    """Why no compiled kernel can run, or None if they can."""
    portable = _load("portable")
    return portable if isinstance(portable, Refusal) else None


def available() -> bool:
    return refusal() is None


@functools.cache
def supported_isas() -> tuple[str, ...]:
    """The instruction sets that were built, that load and that this processor runs, slowest first."""
    return tuple(name for name in _processor_isas() if not isinstance(_load(name), Refusal))


def isa() -> str:
    """The instruction set in use: STRATFORMER_CPU_ISA, or the best."""
    chosen = os.environ.get("STRATFORMER_CPU_ISA") or _best_isa()
    if chosen not in supported_isas():
        failure = _load(chosen) if chosen in _processor_isas() else None
        reason = "this processor lacks it" if chosen in ISAS else "there is no such instruction set"
        reason = failure.reason if isinstance(failure, Refusal) else reason
        raise InputError(
            f"STRATFORMER_CPU_ISA={chosen} cannot run: {reason}. Choose from {', '.join(supported_isas())}."
        )
    return chosen


def notes() -> list[str]:
    """What is amiss with libraries that do run."""
    found = [f"{name}: {failure}" for name in _processor_isas() if isinstance(failure := _load(name), Refusal)]
    record = build_record()
    if available() and record is not None and _in_checkout() and record.sources != sources_digest(_CSRC):
        found.append(f"csrc/ has changed since the last build; {_REBUILD}")
    return found


def call(name: str, *arguments: Any) -> None:
    """Call a C function. Tensors, arrays, structures and None go as pointers, ints as int64, floats as double."""
    library = _load(isa() if available() else "portable")
    if isinstance(library, Refusal):
        raise RuntimeError(f"The compiled kernels cannot run: {library}")
    status = getattr(library, name)(*map(_to_c, arguments))
    if status:
        raise (MemoryError if status == _OUT_OF_MEMORY else ValueError)(library.sf_last_error().decode())


@functools.cache
def _best_isa() -> str:
    best, possible = supported_isas()[-1], _processor_isas()[-1]
    if best != possible:
        warnings.warn(f"stratformer runs its {best} kernels instead of {possible}: {_load(possible)}", stacklevel=1)
    return best


def _processor_isas() -> tuple[str, ...]:
    portable = _load("portable")
    if isinstance(portable, Refusal):
        return ()
    if sys.platform == "win32":  # The library asks the processor through a built-in that MSVC lacks.
        return ISAS[: {"AVX2": 2, "AVX512": 3}.get(torch.backends.cpu.get_cpu_capability(), 1)]
    return ISAS[: portable.sf_best_isa() + 1]


@functools.cache
def _load(isa: str) -> ctypes.CDLL | Refusal:
    path, record = _FOLDER / library_name(isa, sys.platform), build_record()
    if not path.exists():
        return _why_missing(record)
    try:
        _check_complete(path)
        library = ctypes.CDLL(str(path))
    except OSError as error:
        return Refusal(f"library broken: {error}", _REBUILD)
    if not hasattr(library, "sf_interface"):
        return Refusal(f"library broken: {path} is not a stratformer library", _REBUILD)
    library.sf_interface.restype = ctypes.c_char_p
    expected = interface_digest(_CSRC) if _in_checkout() else record and record.interface
    if library.sf_interface().decode() != expected:
        return Refusal(f"library stale: {path} was built from other sources", _REBUILD)
    library.sf_last_error.restype = ctypes.c_char_p
    return library


def _why_missing(record: BuildRecord | None) -> Refusal:
    if record is not None and record.switched_off:
        return Refusal("switched off at build time by USE_CPU_KERNELS=0", f"unset it and {_REBUILD}")
    if record is not None and record.losses:
        return Refusal(f"not built: {'; '.join(record.losses)}", f"get a C++17 compiler and {_REBUILD}")
    return Refusal(f"not built: there is no library in {_FOLDER}", _REBUILD)


def _check_complete(path: Path) -> None:
    """Loading an ELF file that was cut short kills the process, so look for the table that should end it."""
    with path.open("rb") as file:
        header = file.read(64)
    if len(header) == 64 and header.startswith(b"\x7fELF\x02\x01"):
        table_start, entry_size, entries = struct.unpack_from("<Q10xHH", header, 40)
        if path.stat().st_size < table_start + entry_size * entries:
            raise OSError(f"{path}: file cut short")


def _in_checkout() -> bool:
    return (_CSRC / "stratformer.h").exists()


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
