"""One check per backend: None if it can run a dtype on a device, and otherwise the reason."""

import functools
import importlib
import re
from collections.abc import Callable
from types import ModuleType

import torch

from stratformer.ops import native
from stratformer.ops.attention.backends.self_check import self_check
from stratformer.ops.native.refusals import Refusal

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
OLDEST_TRITON = (3, 4)
OLDEST_NVIDIA = (8, 0)
AMD_ARCHITECTURES = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1101", "gfx1200", "gfx1201")

_TRITON_REMEDY = "pip install the triton release that your torch asks for (on Windows: triton-windows)"
_SCATTER_REMEDY = "pip install --no-build-isolation --no-cache-dir --force-reinstall --no-deps torch-scatter"


def check_cpu(device: torch.device, dtype: torch.dtype) -> Refusal | None:
    if device.type != "cpu":
        return Refusal(f"unsupported device {device}: it runs on the CPU only")
    return _check_dtype(dtype) or native.refusal()


def check_triton(device: torch.device, dtype: torch.dtype) -> Refusal | None:
    if device.type not in ("cuda", "cpu"):
        return Refusal(f"unsupported device {device}: it needs an NVIDIA or AMD GPU")
    if device.type == "cpu":
        module = _import_triton()
        if isinstance(module, Refusal):
            return Refusal(module.reason)
        if not module.tiles.INTERPRETED:
            return Refusal("unsupported device cpu: it needs a GPU, or TRITON_INTERPRET=1 set before Python starts")
        return _check_dtype(dtype)
    if refusal := _check_dtype(dtype) or _check_architecture(device):
        return refusal
    module = _import_triton()
    return module if isinstance(module, Refusal) else self_check(module, device, dtype)


def check_scatter(device: torch.device, dtype: torch.dtype) -> Refusal | None:
    if device.type not in ("cuda", "cpu"):
        return Refusal(f"unsupported device {device}: torch-scatter runs on CPUs and on NVIDIA and AMD GPUs")
    module = _import("stratformer.ops.attention.backends.scatter", "torch_scatter", _SCATTER_REMEDY)
    if isinstance(module, Refusal):
        return module
    if device.type == "cuda" and torch.ops.torch_scatter.cuda_version() == -1:
        return Refusal(f"unsupported device {device}: torch-scatter was built for the CPU only", _SCATTER_REMEDY)
    return None


def check_reference(device: torch.device, dtype: torch.dtype) -> Refusal | None:
    return None


CHECKS: dict[str, Callable[[torch.device, torch.dtype], Refusal | None]] = {
    "cpu": check_cpu,
    "triton": check_triton,
    "scatter": check_scatter,
    "reference": check_reference,
}


def _check_dtype(dtype: torch.dtype) -> Refusal | None:
    if dtype in KERNEL_DTYPES:
        return None
    return Refusal(f"unsupported dtype {dtype}: it takes float32, bfloat16 and float16")


def _check_architecture(device: torch.device) -> Refusal | None:
    if not torch.cuda.is_available():
        return Refusal(f"unsupported device {device}: torch sees no GPU")
    remedy = "use a supported GPU"
    if torch.version.hip is None:
        major, minor = torch.cuda.get_device_capability(device)
        if (major, minor) < OLDEST_NVIDIA:
            return Refusal(f"unsupported architecture sm_{major}{minor}: it needs sm_80 (Ampere) or newer", remedy)
        return None
    name = torch.cuda.get_device_properties(device).gcnArchName.split(":")[0]  # as in gfx942:sramecc+:xnack-
    if name not in AMD_ARCHITECTURES:
        return Refusal(f"unsupported architecture {name}: it supports {', '.join(AMD_ARCHITECTURES)}", remedy)
    built_for = [architecture.split(":")[0] for architecture in torch.cuda.get_arch_list()]
    if built_for and name not in built_for:
        reason = f"unsupported architecture {name}: this torch was built for {', '.join(built_for)}"
        return Refusal(reason, f"install a ROCm build of torch that includes {name}")
    return None


def _import_triton() -> ModuleType | Refusal:
    triton = _import("triton", "triton", _TRITON_REMEDY)
    if isinstance(triton, Refusal):
        return triton
    version = getattr(triton, "__version__", "unknown")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TRITON:
        return Refusal(f"package too old: triton {version}, but it needs 3.4 or newer", _TRITON_REMEDY)
    return _import("stratformer.ops.attention.backends.triton", "triton", _TRITON_REMEDY)


@functools.cache
def _import(module: str, package: str, remedy: str) -> ModuleType | Refusal:
    try:
        return importlib.import_module(module)
    except Exception as error:  # An extension built for another torch raises OSError, RuntimeError and more.
        name = package.replace("_", "-")
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            return Refusal(f"package missing: {name} is not installed", remedy)
        return Refusal(f"package broken: importing {name} raised {type(error).__name__}: {error}", remedy)
