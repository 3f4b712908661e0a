"""The whole S3DIS model on the standard room, geometry included, beside the matrix floor.

python scripts/benchmarks/model.py [--points 80000] [--profile]

The floor is the time that the model's linear layers would take at the rate of a 2048 x 2048 float32 product.
"""

import argparse
import time
from collections import Counter
from functools import partial
from typing import Any
from unittest import mock

import torch
from harness import Comparison, in_new_process, peak_megabytes, print_table, reset_peak, room, time_in_turns
from torch import Tensor, nn

from stratformer import PointBatch
from stratformer.models import SemanticSegmenter
from stratformer.ops import native

S3DIS = {"voxel_size": 0.04, "channels": [48, 96, 192, 384], "depths": [2, 2, 6, 2], "heads": [3, 6, 12, 24]}
CLASSES, PRODUCT_SIDE, LARGER = 13, 2048, 10
Scene = tuple[Tensor, Tensor]
# Parts of the names of compiled functions, and the work that they stand for.
PARTS = {"attention": "attention", "dense": "linear layers, LayerNorm, GELU", "neighbour": "pooling", "kernel": "stem"}


class Workload:
    def __init__(self, scene: Scene, activation_checkpointing: bool = False) -> None:
        torch.manual_seed(0)
        xyz, rgb = scene
        backbone = S3DIS | {"drop_path": 0.3, "activation_checkpointing": activation_checkpointing}
        self.model = SemanticSegmenter(6, CLASSES, backbone)
        self.batch = PointBatch(xyz, torch.cat([rgb, xyz], dim=1), torch.tensor([0, len(xyz)]))
        self.labels = torch.randint(CLASSES, (len(xyz),))

    @torch.no_grad()
    def infer(self) -> None:
        self.model.eval()(self.batch)

    def differentiate(self) -> None:
        self.model.zero_grad()
        nn.functional.cross_entropy(self.model.train()(self.batch), self.labels).backward()

    def linear_flops(self) -> int:
        """Of one forward pass."""
        backbone: Any = self.model.backbone
        sizes = [len(level.xyz) for level in backbone.geometry_builder(self.batch.xyz, self.batch.offsets).levels]
        parts: list[tuple[Any, int]] = [(self.model.head, sizes[0]), *zip(backbone.stages, sizes, strict=True)]
        for level, (down, up) in enumerate(zip(backbone.downs, backbone.ups, strict=True)):
            parts += [(down, sizes[level]), (up.skip, sizes[level]), (up.coarse, sizes[level + 1])]
        layers = ((layer, rows) for part, rows in parts for layer in part.modules() if isinstance(layer, nn.Linear))
        return sum(2 * rows * layer.weight.numel() for layer, rows in layers)


def _against_floor(workload: Workload) -> list[Comparison]:
    left, right, out = torch.randn(3, PRODUCT_SIDE, PRODUCT_SIDE)
    product = partial(torch.mm, left, right, out=out)
    times = time_in_turns({"product": product, "infer": workload.infer, "train": workload.differentiate}, rounds=5)
    floor = times["product"] * workload.linear_flops() / (2 * PRODUCT_SIDE**3)
    return [
        Comparison("whole model, forward + backward", "matrix floor", times["train"], 3 * floor, "ms"),
        Comparison("whole model, inference", "matrix floor", times["infer"], floor, "ms"),
    ]


def _training_megabytes(scene: Scene, activation_checkpointing: bool) -> float:
    """Of the whole process, over two steps so that the optimiser's state exists."""
    workload = Workload(scene, activation_checkpointing)
    optimiser = torch.optim.AdamW(workload.model.parameters(), fused=True)
    for _ in range(2):
        workload.differentiate()
        optimiser.step()
    return peak_megabytes()


def _inference_cost(scene: Scene, rounds: int) -> tuple[float, float]:
    """Milliseconds and added megabytes."""
    Workload((scene[0][:1000], scene[1][:1000])).infer()  # Lazy imports are no part of the figure.
    workload = Workload(scene)
    before = reset_peak()
    return time_in_turns({"infer": workload.infer}, rounds)["infer"], peak_megabytes() - before


def _scaling(scene: Scene) -> list[Comparison]:
    points = len(scene[0])
    small, large = in_new_process(_inference_cost, scene, 5), in_new_process(_inference_cost, room(LARGER * points), 2)
    baseline = f"{LARGER} x that at {points:,}"
    return [
        Comparison(f"inference at {LARGER * points:,} points, {what}", baseline, ours, LARGER * theirs, unit)
        for what, unit, ours, theirs in zip(("time", "added memory"), ("ms", "MB"), large, small, strict=True)
    ]


def compare(points: int = 80_000) -> list[Comparison]:
    scene = room(points)
    checkpointed, plain = (in_new_process(_training_megabytes, scene, recompute) for recompute in (True, False))
    memory = Comparison(
        "training step, process memory with activation checkpointing", "without", checkpointed, plain, "MB"
    )
    return [*_against_floor(Workload(scene)), memory, *_scaling(scene)]


def profile(points: int = 80_000, rounds: int = 3) -> dict[str, float]:
    """Milliseconds of a forward and backward pass, by kind of work."""
    workload, call = Workload(room(points)), native.call
    workload.differentiate()
    spent: Counter[str] = Counter()

    def timed(name: str, *arguments: Any) -> None:
        start = time.perf_counter_ns()
        call(name, *arguments)
        spent[next((work for part, work in PARTS.items() if part in name), "geometry")] += (
            time.perf_counter_ns() - start
        )

    start = time.perf_counter_ns()
    with mock.patch.object(native, "call", timed):
        for _ in range(rounds):
            workload.differentiate()
    spent["torch, NumPy and Python"] = time.perf_counter_ns() - start - spent.total()
    return {work: nanoseconds / rounds / 1e6 for work, nanoseconds in spent.most_common()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--points", type=int, default=80_000)
    parser.add_argument("--profile", action="store_true", help="show where the time goes instead")
    options = parser.parse_args()
    if options.profile:
        print("| work | ms |\n|---|---|")
        print(*(f"| {work} | {value:,.0f} |" for work, value in profile(options.points).items()), sep="\n")
    else:
        print_table(compare(options.points))
