"""Run the speed and memory benchmarks; print a table, and write it with JSON and a plot.

python scripts/benchmarks/run.py [--out runs/benchmark] [--only attention geometry] [--points 80000]

Use an idle machine. OMP_NUM_THREADS sets the threads and STRATFORMER_CPU_ISA the instruction set.
"""

import argparse
import importlib
import importlib.util
import json
import platform
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from harness import Comparison, format_table

from stratformer._files import write_text
from stratformer.ops import native

SUITES = ("attention", "cross_attention", "patches", "geometry", "model", "serialized")


def _machine() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    return {
        "processor": names[0].split(":")[1].strip() if names else platform.processor(),
        "threads": torch.get_num_threads(),
        "instruction_set": native.isa(),
        "torch": torch.__version__,
    }


def _measure(suite: str, points: int, skip: list[str]) -> list[Comparison]:
    compare = importlib.import_module(suite).compare
    if suite == "cross_attention":
        return compare(most_keys=points * 35 // 80)
    return compare(points, skip=skip) if suite == "attention" else compare(points)


def _plot(rows: list[Comparison], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 0.42 * len(rows) + 1.2), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [f"{row.work}\nagainst {row.baseline_name}" for row in rows],
        [row.gain - 1 for row in rows],
        left=1,
        color=["#2a7fba" if row.unit == "ms" else "#d98e32" for row in rows],
    )
    axes.bar_label(bars, [f"{row.gain:.2f}" for row in rows], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="baseline / ours (blue: time, orange: memory)", title=title)
    axes.set_xlim(min(1, *(row.gain for row in rows)) / 2, max(1, *(row.gain for row in rows)) * 2)
    axes.tick_params(axis="y", labelsize=8)
    axes.invert_yaxis()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    parser.add_argument("--only", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--points", type=int, default=80_000)
    parser.add_argument("--skip", nargs="+", default=[], help="attention baselines: sdpa, flex, edges, scatter")
    options = parser.parse_args()
    if not native.available():
        parser.error("the compiled kernels are not usable; `stratformer doctor` says why")
    if "attention" in options.only and "scatter" not in options.skip and not importlib.util.find_spec("torch_scatter"):
        parser.error("torch-scatter is missing: run `make scatter`, or pass --skip scatter")

    machine = _machine()
    title = "{processor}, {threads} threads, {instruction_set}, torch {torch}".format(**machine)
    rows: list[Comparison] = []
    for suite in options.only:
        print(f"measuring {suite} ...", flush=True)
        rows += _measure(suite, options.points, options.skip)
    table = f"{title}\n\n{format_table(rows)}\n"
    print(table)
    results = [asdict(row) | {"gain": row.gain} for row in rows]
    write_text(options.out / "results.md", table)
    write_text(options.out / "results.json", json.dumps({"format_version": 1, **machine, "results": results}, indent=2))
    _plot(rows, title, options.out / "results.png")
    print(f"Wrote results.md, results.json and results.png to {options.out}")


if __name__ == "__main__":
    main()
