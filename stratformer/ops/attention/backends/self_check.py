"""Guards against a miscompiled GPU kernel: before its first use it must agree with the reference on two small calls."""

from types import ModuleType

import torch
from torch import Tensor

from stratformer.ops.attention.backends import reference
from stratformer.ops.attention.backends.problem import Gradients, Problem
from stratformer.ops.native.refusals import Refusal

# The largest error as a fraction of a tensor's largest entry. Rounding stays below a fifth of this.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
_REMEDY = "install a C compiler, which Triton needs, and the triton release that your torch asks for"
_verdicts: dict[tuple[torch.device, torch.dtype], Refusal | None] = {}


def self_check(backend: ModuleType, device: torch.device, dtype: torch.dtype) -> Refusal | None:
    """Runs once per device and dtype, and leaves the random state alone."""
    if (device, dtype) not in _verdicts:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return None  # A graph that is being captured cannot be waited for; the next ordinary call checks.
        with torch.autocast(device.type, enabled=False), torch.autocast("cpu", enabled=False), torch.device("cpu"):
            _verdicts[device, dtype] = _compare(backend, device, dtype)
    return _verdicts[device, dtype]


def _compare(backend: ModuleType, device: torch.device, dtype: torch.dtype) -> Refusal | None:
    for problem in _problems(dtype):
        on_device = Problem._make(field.to(device) if isinstance(field, Tensor) else field for field in problem)
        try:
            results = _results(backend, on_device)
        except torch.OutOfMemoryError:
            raise  # This says nothing about the kernel.
        except Exception as error:
            return Refusal(f"self-check failed: {type(error).__name__}: {error}", _REMEDY)
        for name, expected in _results(reference, problem).items():
            difference = float((results[name] - expected).abs().max() / expected.abs().max())
            if not difference <= _TOLERANCES[dtype]:
                return Refusal(f"self-check failed: {name} differs from the reference by {difference:.2g}", _REMEDY)
    return None


def _problems(dtype: torch.dtype) -> tuple[Problem, Problem]:
    """Windows with position tables, and masked cross-attention. The first group's keys are split among programs."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    q, k, v = (normal(rows, 2, 16).to(dtype) for rows in (50, 320, 320))
    tables = [normal(64, 2, 16, 3) / 4 for _ in range(3)]
    plain = Problem._make([q, k, v] + [None] * (len(Problem._fields) - 3))._replace(
        query_offsets=torch.tensor([0, 5, 50]),
        key_offsets=torch.tensor([0, 285, 320]),
        scale=0.25,
        position_offset=2.0,
        inverse_step=16.0,
        causal=False,
        dropout=0.0,
    )
    windows = plain._replace(
        query_index=torch.randperm(len(q), generator=generator),
        key_index=torch.randint(len(k), (len(k),), generator=generator),
        query_xyz=normal(len(q), 3),
        key_xyz=normal(len(k), 3),
        query_table=tables[0],
        key_table=tables[1],
        value_table=tables[2],
    )
    return windows, plain._replace(mask=normal(5 * 285 + 45 * 35, 1) > 0)


def empty_gradients(problem: Problem) -> Gradients:
    inputs = (getattr(problem, name) for name in Gradients._fields)
    return Gradients._make(None if tensor is None else torch.empty_like(tensor) for tensor in inputs)


def _results(backend: ModuleType, problem: Problem) -> dict[str, Tensor]:
    out, lse = backend.forward(problem)
    gradients = empty_gradients(problem)
    backend.backward(problem, out, lse, problem.q, torch.ones_like(lse), gradients)
    named = {f"the gradient of {name}": x for name, x in gradients._asdict().items() if x is not None}
    return {name: x.float().cpu() for name, x in {"the output": out, "the log-sum-exp": lse, **named}.items()}
