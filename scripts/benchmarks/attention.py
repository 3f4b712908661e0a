"""Level-0 attention of the S3DIS model on the standard room, beside the baselines.

python scripts/benchmarks/attention.py [--points 80000] [--device cuda] [--skip flex scatter]
"""

import argparse
from collections.abc import Collection
from functools import partial

import attention_baselines as baselines
import torch
from harness import Comparison, in_new_process, peak_megabytes, print_table, reset_peak, room, time_in_turns
from torch import Tensor

from stratformer.geometry.windows import StratifiedWindows
from stratformer.models.backbones.stratified.geometry import GeometryBuilder
from stratformer.ops import RelativePosition, sparse_attention

VOXEL, WINDOW_VOXELS, BINS_PER_WINDOW, SPARSE_KEY_SCALE, HEADS, HEAD_SIZE = 0.04, 4, 16, 8, 3, 16
BASELINES = {
    "sdpa": "padded SDPA, no tables",
    "flex": "FlexAttention, no tables",
    "edges": "edge list, plain torch",
    "scatter": "edge list, torch-scatter",
}


class Workload:
    """The first block's pattern, with rows in the order that the model keeps them; every method gets the same."""

    def __init__(self, points: int, device: str = "cpu") -> None:
        builder = GeometryBuilder(VOXEL, WINDOW_VOXELS, (1,), StratifiedWindows(WINDOW_VOXELS, SPARSE_KEY_SCALE))
        windows = builder(room(points)[0], torch.tensor([0, points])).levels[0].windows[0].to(device)
        self.pattern = windows.pattern
        torch.manual_seed(0)
        self.qkv = [torch.randn(points, HEADS, HEAD_SIZE, device=device, requires_grad=True) for _ in range(3)]
        shape = 4 * BINS_PER_WINDOW, HEADS, HEAD_SIZE, 3
        self.tables = [(0.02 * torch.randn(shape, device=device)).requires_grad_() for _ in range(3)]
        self.upstream = torch.randn(points, HEADS, HEAD_SIZE, device=device)
        window = VOXEL * WINDOW_VOXELS
        step = window / BINS_PER_WINDOW
        xyz = windows.positions
        self.position = RelativePosition(xyz, xyz, 2 * window - step / 100, step, *self.tables)

    def method(self, name: str) -> baselines.Attend:
        if name == "ours":
            return partial(sparse_attention, pattern=self.pattern, position=self.position)
        if name in ("edges", "scatter"):
            return baselines.edge_list(self.pattern, self.position, use_scatter=name == "scatter")
        return (baselines.padded_sdpa if name == "sdpa" else baselines.flex_attention)(self.pattern)

    def run(self, attend: baselines.Attend, backward: bool) -> list[Tensor]:
        if not backward:
            with torch.no_grad():
                return [attend(*(x.detach() for x in self.qkv))]
        out = attend(*self.qkv)
        gradients = torch.autograd.grad(out, [*self.qkv, *self.tables], self.upstream, allow_unused=True)
        return [out.detach(), *(gradient for gradient in gradients if gradient is not None)]


def _check_agreement(name: str, ours: list[Tensor], theirs: list[Tensor]) -> None:
    for mine, other in zip(ours, theirs, strict=True):
        error = float((mine - other).abs().max() / other.abs().max())
        if not error < 2e-3:
            raise SystemExit(f"{BASELINES[name]} differs from ours by {error:.2g} of its largest value")


def _added_megabytes(name: str, points: int) -> float:
    small = Workload(1000)
    small.run(small.method(name), backward=True)  # Lazy imports are no part of the figure.
    workload = Workload(points)
    attend = workload.method(name)
    before = reset_peak()
    workload.run(attend, backward=True)
    return peak_megabytes() - before


def _against(workload: Workload, name: str, backward: bool) -> Comparison:
    ours, theirs = workload.method("ours"), workload.method(name)
    with_tables = name in ("edges", "scatter")
    alike = ours if with_tables else partial(sparse_attention, pattern=workload.pattern)
    _check_agreement(name, workload.run(alike, backward), workload.run(theirs, backward))
    work = {"ours": partial(workload.run, ours, backward), name: partial(workload.run, theirs, backward)}
    slow = with_tables and workload.pattern.device.type == "cpu"
    times = time_in_turns(work, rounds=5, warm_up=0) if slow else time_in_turns(work, rounds=11)
    passes = "forward + backward" if backward else "forward"
    return Comparison(f"attention with tables, {passes}", BASELINES[name], times["ours"], times[name], "ms")


def _thread_scaling(workload: Workload) -> Comparison:
    threads, attend = torch.get_num_threads(), workload.method("ours")

    def run_on(count: int) -> None:
        if torch.get_num_threads() != count:
            torch.set_num_threads(count)
        workload.run(attend, backward=True)

    times = time_in_turns({"one": partial(run_on, 1), "all": partial(run_on, threads)}, rounds=15)
    return Comparison(
        f"attention on {threads} threads, forward + backward", "1 thread", times["all"], times["one"], "ms"
    )


def compare(points: int = 80_000, device: str = "cpu", skip: Collection[str] = ()) -> list[Comparison]:
    workload = Workload(points, device)
    # FlexAttention has no backward on a CPU.
    cases = [("sdpa", False), ("sdpa", True), ("flex", False), ("edges", True), ("scatter", True)]
    cases += [("flex", True)] if device != "cpu" else []
    rows = [_against(workload, name, backward) for name, backward in cases if name not in skip]
    if device == "cpu":
        rows.append(_thread_scaling(workload))
        ours = in_new_process(_added_megabytes, "ours", points)
        for name in (name for name in ("sdpa", "scatter") if name not in skip):
            theirs = in_new_process(_added_megabytes, name, points)
            rows.append(Comparison("attention, added memory", BASELINES[name], ours, theirs, "MB"))
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--points", type=int, default=80_000)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--skip", nargs="*", choices=list(BASELINES), default=[])
    print_table(compare(**vars(parser.parse_args())))
