"""Fixtures and the tolerance rule for tests that run on every backend."""

import contextlib
import os
from typing import NamedTuple

import pytest
import torch

from stratformer.ops import native
from stratformer.ops.attention.backends.checks import CHECKS

GPU = torch.device("cuda", 0) if torch.cuda.is_available() else None
IMPLEMENTATIONS = ["reference", "scatter", *(f"cpu-{isa}" for isa in native.ISAS), "triton"]


class Backend(NamedTuple):
    name: str
    device: torch.device


def use_backend(implementation, monkeypatch):
    """Skip if it cannot run, unless STRATFORMER_REQUIRE_BACKENDS (names joined by commas) lists it."""
    name, _, isa = implementation.partition("-")
    device = torch.device("cpu") if name == "cpu" or GPU is None else GPU
    # After a failed self-check, the suite is what shows where the kernels go wrong.
    monkeypatch.setattr("stratformer.ops.attention.backends.checks.self_check", lambda *_: None)
    refusal = CHECKS[name](device, torch.float32)
    if refusal is not None:
        required = name in os.environ.get("STRATFORMER_REQUIRE_BACKENDS", "").split(",")
        (pytest.fail if required else pytest.skip)(f"{name}: {refusal.reason}")
    if isa:
        if isa not in native.supported_isas():
            pytest.skip(f"this processor or build has no {isa}")
        monkeypatch.setenv("STRATFORMER_CPU_ISA", isa)
    if name == "triton" and GPU is None:
        _speed_up_interpreter(monkeypatch)
    return Backend(name, device)


def use_gpu_tiles(backend, monkeypatch):
    """Make the interpreter cut the work as a GPU would."""
    if backend.name == "triton":
        monkeypatch.setattr("stratformer.ops.attention.backends.triton.plan.WIDEN_TILES", False)


@contextlib.contextmanager
def deterministic_algorithms():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def assert_conforms(results, exact, plain):
    """Each error against float64 is at most twice (gradients: three times) that of plain torch, plus a floor.

    The backward pass recomputes weights from the stored log-sum-exp, so for huge logits the floor of the gradients
    grows by that number's rounding. Plain torch does not show it when one key takes all the weight.
    """
    assert results.keys() == exact.keys()
    precision = 1e-12 if results["out"].dtype == torch.float64 else 1e-5
    lse_rounding = torch.finfo(results["lse"].dtype).eps * max([0, *exact["lse"].nan_to_num(neginf=0).abs().flatten()])
    for name, expected in exact.items():
        result, finite = results[name].double(), expected.isfinite()
        assert result.shape == expected.shape, name
        assert torch.equal(result[~finite], expected[~finite]), name
        if finite.any():
            error, baseline = ((x.double() - expected)[finite].abs().max() for x in (result, plain[name]))
            factor, floor = (3, precision + lse_rounding) if name.startswith("grad") else (2, precision)
            limit = factor * baseline + floor * expected[finite].abs().max().clamp_min(1)
            assert error <= limit, f"{name} is off by {error:.3g}, and plain torch by {baseline:.3g}"


def _speed_up_interpreter(monkeypatch):
    """Triton's interpreter spends most of its time patching its own modules again on every call of a device function.

    It also emulates overflow checks on 32-bit integers whose outcome only a debug build reads.
    """
    from triton.runtime import interpreter

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", _call_patching_once(interpreter))
    monkeypatch.setattr(
        interpreter.interpreter_builder, "options", interpreter.InterpreterOptions(sanitize_overflow=False)
    )


def _call_patching_once(interpreter):
    call, patched = interpreter.InterpretedFunction.__call__, set()

    def patching_once(function, *arguments, **keywords):
        if function.fn.__module__ in patched:
            return function.rewrite()(*arguments, **keywords)
        patched.add(function.fn.__module__)
        return call(function, *arguments, **keywords)

    return patching_once
