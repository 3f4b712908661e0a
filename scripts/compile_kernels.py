"""Compile the Triton kernels for GPUs that are not there, and print what they use as a Markdown table.

The backend's own launch code runs against a stand-in driver, so these are the very specialisations that a GPU gets.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from triton.backends.compiler import GPUTarget

from stratformer.ops.attention.backends import triton as backend
from stratformer.ops.attention.backends.problem import Problem
from stratformer.ops.attention.backends.self_check import empty_gradients

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def problem(dtype: torch.dtype, groups: int, queries: int, heads: int, bins: int = 0, width: int = 16) -> Problem:
    """Equal groups of `queries` queries. Only shapes and types matter here."""
    rows = groups * queries
    q, k, v = torch.zeros(rows, 3, heads, width, dtype=dtype).unbind(1)
    offsets = torch.arange(groups + 1) * queries
    fields: dict[str, Any] = dict.fromkeys(Problem._fields)
    fields.update(q=q, k=k, v=v, query_offsets=offsets, key_offsets=offsets, causal=False, dropout=0.0)
    fields.update(scale=0.25, position_offset=0.32, inverse_step=100.0)
    if bins:
        table, xyz, index = torch.zeros(bins, heads, width, 3), torch.zeros(rows, 3), torch.arange(rows)
        fields.update(query_table=table, key_table=table, value_table=table, query_xyz=xyz, key_xyz=xyz)
        fields.update(query_index=index, key_index=index)
    return Problem(**fields)


def masked(base: Problem) -> Problem:
    return base._replace(mask=torch.ones(16, 1, dtype=torch.bool))


def with_every_keyword(base: Problem, ranks: bool) -> Problem:
    rank = torch.arange(len(base.q)) if ranks else None
    bias, seed = torch.zeros(16, base.q.shape[1]), torch.zeros(1, dtype=torch.int64)
    return masked(base)._replace(bias=bias, seed=seed, dropout=0.1, causal=True, query_rank=rank, key_rank=rank)


SHAPES: dict[str, Callable[[torch.dtype], Problem]] = {
    "s3dis": lambda dtype: problem(dtype, groups=16, queries=18, heads=3, bins=64),
    "scannet": lambda dtype: problem(dtype, groups=16, queries=25, heads=6, bins=80),
    "decoder": lambda dtype: masked(problem(dtype, groups=8, queries=100, heads=8)),
    "pairs": lambda dtype: with_every_keyword(problem(dtype, groups=16, queries=1, heads=1, bins=9, width=5), True),
    "sequence": lambda dtype: with_every_keyword(problem(dtype, groups=2, queries=128, heads=8, width=64), False),
    "wide": lambda dtype: problem(dtype, groups=2, queries=128, heads=2, width=128),
}


def compile_kernels(case: Problem, target: GPUTarget, deterministic: bool) -> list[Any]:
    """The compiled kernels of one forward and backward pass, in launch order."""
    compiled = []

    def compile_only(kernel: Any, grid: tuple[int, ...], *values: Any, like: Any, **options: Any) -> None:
        compiled.append(kernel.warmup(*values, grid=grid, **options))

    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: target.arch, get_current_stream=lambda _: 0
    )
    triton.runtime.driver.set_active(driver)
    torch.use_deterministic_algorithms(deterministic)
    hip = "6" if target.backend == "hip" else None
    with mock.patch.object(backend.launching, "launch", compile_only), mock.patch.object(torch.version, "hip", hip):
        out, lse = backend.forward(case)
        backend.backward(case, out, lse, out, lse, empty_gradients(case))
    return compiled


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=list(TARGETS), default=list(TARGETS))
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=["s3dis", "decoder"])
    parser.add_argument("--dtypes", nargs="+", choices=["float32", "bfloat16", "float16"], default=["float32"])
    parser.add_argument("--deterministic", action="store_true", help="compile the repeatable backward pass")
    parser.add_argument("--json", action="store_true", help="print one JSON object per kernel")
    options = parser.parse_args()
    if not options.json:
        print("| shape | dtype | target | kernel: registers / spilled bytes / shared bytes |\n|---|---|---|---|")
    for shape in options.shapes:
        for dtype in options.dtypes:
            for name in options.targets:
                case = SHAPES[shape](getattr(torch, dtype))
                rows = [resources(kernel) for kernel in compile_kernels(case, TARGETS[name], options.deterministic)]
                if options.json:
                    print(*(json.dumps({"shape": shape, "target": name, **row}) for row in rows), sep="\n")
                else:
                    cells = ("{kernel} {registers} / {spilled} / {shared}".format(**row) for row in rows)
                    print(f"| {shape} | {dtype} | {name} | {', '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
