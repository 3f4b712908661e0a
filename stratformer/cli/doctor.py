"""`stratformer doctor`: which attention backends are usable, and why not."""

import argparse
import json
import os
import platform
import warnings
from importlib import metadata
from typing import Any

import torch

from stratformer import __version__
from stratformer.errors import InputError
from stratformer.ops import native
from stratformer.ops.attention.backends import choose_backend
from stratformer.ops.attention.backends.checks import CHECKS
from stratformer.ops.native.refusals import Refusal

FORMAT_VERSION = 1
_PACKAGES = ("numpy", "triton", "torch-scatter", "lightning")
_SWITCHES = ("STRATFORMER_BACKEND", "STRATFORMER_CPU_ISA", "TRITON_INTERPRET")


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="stratformer doctor",
        description="Say which attention backends are usable, and why not. On a GPU this runs the kernels' self-check.",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    as_json = parser.parse_args(argv).json
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The report says all that they would.
        report = _report()
    print(json.dumps(report, indent=2) if as_json else _text(report))
    return 0


def _report() -> dict[str, Any]:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    apple = [torch.device("mps")] if torch.backends.mps.is_available() else []
    devices = [*gpus, *apple, torch.device("cpu")]
    versions = {"stratformer": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    return {
        "format_version": FORMAT_VERSION,
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions | {package: _version(package) for package in _PACKAGES},
        "threads": torch.get_num_threads(),
        "cpu_kernels": _cpu_kernels(),
        "gpus": {str(gpu): torch.cuda.get_device_name(gpu) for gpu in gpus},
        "switches": {name: os.environ[name] for name in _SWITCHES if os.environ.get(name)},
        "backends": {name: _backend(name, devices) for name in CHECKS},
        "auto": {str(device): _automatic(device) for device in devices},
    }


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _cpu_kernels() -> dict[str, Any]:
    record, isa, notes = native.build_record(), None, native.notes()
    if native.available():
        try:
            isa = native.isa()
        except InputError as error:
            notes.append(str(error))
        notes += record.losses if record else []
    return {
        "instruction_set": isa,
        "instruction_sets": list(native.supported_isas()),
        "openmp": bool(record and record.openmp),
        "notes": notes,
    }


def _backend(name: str, devices: list[torch.device]) -> dict[str, Any]:
    """The reason is that of the first device that is meant for the backend but refused."""
    refusals = {str(device): _check(name, device) for device in devices}
    usable = [device for device, refusal in refusals.items() if refusal is None]
    refused = [refusal for refusal in refusals.values() if refusal is not None]
    shown = next((refusal for refusal in refused if refusal.remedy), refused[0] if not usable else None)
    reason, remedy = shown or (None, None)
    return {"usable": bool(usable), "devices": usable, "reason": reason, "remedy": remedy}


def _check(name: str, device: torch.device) -> Refusal | None:
    try:
        if name == "cpu" and native.available():
            native.isa()
        return CHECKS[name](device, torch.float32)
    except (InputError, RuntimeError) as error:  # A full or lost GPU must not end the report.
        return Refusal(str(error))


def _automatic(device: torch.device) -> dict[str, str | None]:
    try:
        choice = choose_backend("auto", device, torch.float32)
    except (InputError, RuntimeError) as error:
        return {"backend": None, "reason": str(error)}
    return {"backend": choice.name, "reason": choice.reason}


def _text(report: dict[str, Any]) -> str:
    kernels = report["cpu_kernels"]
    threading = "OpenMP" if kernels["openmp"] else "std::thread"
    built = f"{kernels['instruction_set']} (of {', '.join(kernels['instruction_sets'])}), with {threading}"
    rows = [
        ("system", report["system"]),
        ("versions", ", ".join(f"{name} {version or 'not installed'}" for name, version in report["versions"].items())),
        ("instruction set", built if kernels["instruction_set"] else "none"),
        *(("note", note) for note in kernels["notes"]),
        ("threads", report["threads"]),
        ("GPUs", ", ".join(f"{device} {name}" for device, name in report["gpus"].items()) or "none"),
        *(("switch", f"{name}={value}") for name, value in report["switches"].items()),
        ("", ""),
        *((f"{name} backend", _verdict(entry)) for name, entry in report["backends"].items()),
        ("", ""),
        *((f"auto on {on}", f"{x['backend'] or 'error'}: {x['reason']}") for on, x in report["auto"].items()),
    ]
    return "\n".join(f"{label:<19}{value}".rstrip() for label, value in rows)


def _verdict(entry: dict[str, Any]) -> str:
    state = f"usable on {', '.join(entry['devices'])}" if entry["usable"] else "not usable"
    if entry["reason"] is None:
        return state
    return f"{state}{'; elsewhere' if entry['usable'] else ''}: {Refusal(entry['reason'], entry['remedy'])}"
