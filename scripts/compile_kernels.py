"""Compile the Triton kernels for GPUs that are not there, and check what they use against each card's limits.

The backends' own launch code runs against a stand-in driver, so these are the very specialisations that a GPU gets.
Problems are meta tensors ten times the size of the benchmarks, so their grids and offsets are checked too.
It prints a line of JSON per kernel. The exit status is 1 if a kernel fails on a card that the backend accepts.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from triton.backends.compiler import GPUTarget

from stratformer.ops.attention.backends import triton as backend
from stratformer.ops.attention.backends.problem import Problem
from stratformer.ops.attention.backends.self_check import empty_gradients
from stratformer.ops.convolution import triton as convolution

POINTS = 800_000
MOST_SPILLED = 1024  # bytes per thread; beyond this a kernel works from memory rather than from registers
WIDTHS, DTYPES = (16, 18, 64, 128, 256), ("float32", "bfloat16", "float16")  # a width for each padded head size


class Card(NamedTuple):
    target: GPUTarget
    shared_kib: int  # per program
    accepted: bool = True


CARDS = {
    "sm_75": Card(GPUTarget("cuda", 75, 32), 64, accepted=False),
    "sm_80": Card(GPUTarget("cuda", 80, 32), 163),
    "sm_86": Card(GPUTarget("cuda", 86, 32), 99),
    "sm_90": Card(GPUTarget("cuda", 90, 32), 227),
    "gfx942": Card(GPUTarget("hip", "gfx942", 64), 64),
}


def problem(dtype: torch.dtype, width: int, queries: int, heads: int, bins: int = 0, groups: int = 0) -> Problem:
    """Groups of about `queries` queries, or so few `groups` that their keys are split."""
    q, k, v = torch.empty(POINTS, 3, heads, width, dtype=dtype).unbind(1)
    offsets = torch.arange((groups or POINTS // queries) + 1)
    fields: dict[str, Any] = dict.fromkeys(Problem._fields)
    fields.update(q=q, k=k, v=v, query_offsets=offsets, key_offsets=offsets, causal=False, dropout=0.0)
    fields.update(scale=0.25, position_offset=0.32, inverse_step=100.0)
    if bins:
        table, xyz, index = torch.empty(bins, heads, width, 3), torch.empty(POINTS, 3), torch.arange(POINTS)
        fields.update(query_table=table, key_table=table, value_table=table, query_xyz=xyz, key_xyz=xyz)
        fields.update(query_index=index, key_index=index)
    return Problem(**fields)


def masked(base: Problem) -> Problem:
    return base._replace(mask=torch.ones(100 * POINTS, 1, dtype=torch.bool))


def with_every_keyword(base: Problem, ranks: bool) -> Problem:
    rank = torch.arange(len(base.q)) if ranks else None
    bias, seed = torch.zeros(100 * POINTS, base.q.shape[1]), torch.zeros(1, dtype=torch.int64)
    return masked(base)._replace(bias=bias, seed=seed, dropout=0.1, causal=True, query_rank=rank, key_rank=rank)


def attend(case: Problem) -> None:
    out, lse = backend.forward(case)
    backend.backward(case, out, lse, out, lse, empty_gradients(case))


def convolve(dtype: torch.dtype, width: int) -> None:
    x, weight = torch.empty(POINTS, 2 * width, dtype=dtype), torch.empty(2 * width, 27, 2 * width, dtype=dtype)
    table = torch.empty(POINTS, 27, dtype=torch.int32)
    convolution.convolve(x, table, weight, x[0], False)
    convolution.convolve(x, table, weight, None, True)
    convolution.weight_gradient(x, table, x)


SHAPES: dict[str, Callable[[torch.dtype, int], None]] = {
    "windows": lambda dtype, width: attend(problem(dtype, width, queries=18, heads=3, bins=64)),
    "decoder": lambda dtype, width: attend(masked(problem(dtype, width, queries=100, heads=8, groups=1))),
    "patches": lambda dtype, width: attend(problem(dtype, width, queries=1024, heads=2)),
    "pairs": lambda dtype, width: attend(with_every_keyword(problem(dtype, width, queries=1, heads=1, bins=9), True)),
    "sequence": lambda dtype, width: attend(with_every_keyword(problem(dtype, width, queries=128, heads=8), False)),
    "convolution": convolve,
}


def compile_kernels(shape: str, dtype: torch.dtype, width: int, card: Card) -> list[dict[str, Any]]:
    """What the kernels of one forward and backward pass use, and the limits that they break, in launch order."""
    rows = []

    def compile_only(kernel: Any, grid: tuple[int, ...], *values: Any, like: Any, num_warps: int = 4) -> None:
        row = resources(kernel.warmup(*values, grid=grid, num_warps=num_warps))
        threads = grid[0] * num_warps * card.target.warp_size  # AMD counts these in 32 bits
        broken = {
            "shared memory": row["shared"] > 1024 * card.shared_kib,
            "spills": row["spilled"] > MOST_SPILLED,
            "grid": threads >= 2**32 or max(grid[1:], default=0) > 65_535,
            "32-bit offsets": width <= 64 and max(extents(values)) >= 2**31,
            "three digits of float32": "tf32" in row["precisions"],
        }
        rows.append(row | {"faults": [limit for limit, is_broken in broken.items() if is_broken]})

    target = card.target
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: target.arch, get_current_stream=lambda _: 0
    )
    triton.runtime.driver.set_active(driver)
    hip = "6" if target.backend == "hip" else None
    with mock.patch.object(backend.launching, "launch", compile_only), mock.patch.object(torch.version, "hip", hip):
        try:
            with torch.device("meta"):
                SHAPES[shape](dtype, width)
        except (triton.TritonError, RuntimeError) as error:
            rows.append({"kernel": "next", "faults": [f"does not compile: {str(error).strip()[-200:]!r}"]})
    return rows


def extents(values: tuple[Any, ...]) -> Iterator[int]:
    """The farthest offset into each tensor. Kernels number rows in 64 bits; usual heads must not depend on that."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
        elif isinstance(value, tuple):
            yield from extents(value)


def resources(kernel: Any) -> dict[str, Any]:
    """Registers and spilled bytes per thread, shared bytes per program, and the precisions of its matrix products."""
    if "cubin" in kernel.asm:
        with tempfile.TemporaryDirectory() as folder:
            binary = Path(folder, "kernel.cubin")
            binary.write_bytes(kernel.asm["cubin"])
            tool = triton.knobs.nvidia.cuobjdump.path
            report = subprocess.run([tool, "-res-usage", binary], capture_output=True, text=True, check=True).stdout
        patterns = r"REG:(\d+)", r"STACK:(\d+)"
    else:
        report, patterns = kernel.asm["amdgcn"], (r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)")
    registers, spilled = (int(re.findall(pattern, report)[0]) for pattern in patterns)
    return {
        "kernel": kernel.name.removesuffix("_kernel"),
        "registers": registers,
        "spilled": spilled,
        "shared": kernel.metadata.shared,
        "precisions": sorted(set(re.findall(r"tt\.dot .*inputPrecision = (\w+)", kernel.asm["ttir"]))),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--targets", nargs="+", choices=list(CARDS), default=list(CARDS))
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=["windows", "decoder", "convolution"])
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["float32"])
    parser.add_argument("--widths", nargs="+", type=int, default=[16], help="of a head; convolutions get twice that")
    parser.add_argument("--all", action="store_true", help="every shape, dtype and head size")
    parser.add_argument("--deterministic", action="store_true", help="compile the repeatable backward pass")
    options = parser.parse_args()
    torch.use_deterministic_algorithms(options.deterministic)
    cases = (SHAPES, DTYPES, WIDTHS) if options.all else (options.shapes, options.dtypes, options.widths)
    failed = False
    for shape, dtype, width, name in product(*cases, options.targets):
        for row in compile_kernels(shape, getattr(torch, dtype), width, CARDS[name]):
            print(json.dumps({"shape": shape, "dtype": dtype, "width": width, "target": name, **row}), flush=True)
            failed |= CARDS[name].accepted and bool(row["faults"])
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
