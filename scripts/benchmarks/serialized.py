"""Inference of PTv3 and LitePT on the standard room, geometry included, beside the matrix floor.

python scripts/benchmarks/serialized.py [--points 80000]

The floor is the time that the linear layers, the occupied pairs of each convolution and attention's two products would
take at the rate of a 2048 x 2048 float32 product.
"""

import argparse
from functools import partial
from typing import Any

import torch
from harness import Comparison, in_new_process, peak_megabytes, print_table, reset_peak, room, time_in_turns
from torch import Tensor, nn

from stratformer import PointBatch
from stratformer.layers import SparseConv
from stratformer.models import SemanticSegmenter
from stratformer.models.backbones.serialized.blocks import LocalTerm, PatchTransformer, Projection
from stratformer.training.config.command import compose

CLASSES, PRODUCT_SIDE, LARGER = 20, 2048, 10
PRESETS = {"ptv3": "PTv3", "litept": "LitePT"}
Scene = tuple[Tensor, Tensor]


def preset(name: str) -> dict[str, Any]:
    return compose("train", [f"model/backbone={name}", "data.voxel_size=0.04"])["model"]["backbone"]


class Workload:
    def __init__(self, backbone: dict[str, Any]) -> None:
        torch.manual_seed(0)
        self.model = SemanticSegmenter(6, CLASSES, backbone).eval()

    @torch.no_grad()
    def infer(self, scene: Scene) -> None:
        xyz, rgb = scene
        self.model(PointBatch(xyz, torch.cat([rgb, xyz], dim=1), torch.tensor([0, len(xyz)])))

    def multiply_adds(self, scene: Scene) -> int:
        counts = [len(scene[0]) * self.model.head.weight.numel()]

        def count(module: nn.Module, inputs: tuple[Any, ...]) -> None:
            rows, width = inputs[0].shape
            counts.extend(rows * layer.weight.numel() for layer in module.children() if isinstance(layer, nn.Linear))
            if isinstance(module, SparseConv):
                counts.append(int((inputs[1] >= 0).sum()) * width * len(module.weight))
            if isinstance(module, PatchTransformer):
                counts.append(2 * inputs[1].num_pairs * width)

        parts = LocalTerm | PatchTransformer | Projection | SparseConv
        hooks = [
            module.register_forward_pre_hook(count) for module in self.model.modules() if isinstance(module, parts)
        ]
        self.infer(scene)
        for hook in hooks:
            hook.remove()
        return sum(counts)


def _against_floor(name: str, scene: Scene) -> Comparison:
    workload, (left, right, out) = Workload(preset(name)), torch.randn(3, PRODUCT_SIDE, PRODUCT_SIDE)
    times = time_in_turns(
        {"product": partial(torch.mm, left, right, out=out), "infer": partial(workload.infer, scene)}, 5
    )
    floor = times["product"] * workload.multiply_adds(scene) / PRODUCT_SIDE**3
    return Comparison(f"{PRESETS[name]} inference", "matrix floor", times["infer"], floor, "ms")


def _inference_cost(backbone: dict[str, Any], scene: Scene, rounds: int) -> tuple[float, float, float]:
    """Milliseconds, added megabytes, and those of the whole process."""
    workload = Workload(backbone)
    workload.infer((scene[0][:1000], scene[1][:1000]))  # Lazy imports are no part of the figure.
    before = reset_peak()
    milliseconds = time_in_turns({"infer": partial(workload.infer, scene)}, rounds)["infer"]
    return milliseconds, peak_megabytes() - before, peak_megabytes()


def compare(points: int = 80_000) -> list[Comparison]:
    scene, backbone = room(points), preset("ptv3")
    *small, process = in_new_process(_inference_cost, backbone, scene, 3)
    *large, _ = in_new_process(_inference_cost, backbone, room(LARGER * points), 1)
    baseline = f"{LARGER} x that at {points:,}"
    return [
        *(_against_floor(name, scene) for name in PRESETS),
        Comparison("PTv3 inference, process memory", "the limit", process, 1200, "MB"),
        *(
            Comparison(f"PTv3 inference at {LARGER * points:,} points, {what}", baseline, ours, LARGER * theirs, unit)
            for what, unit, ours, theirs in zip(("time", "added memory"), ("ms", "MB"), large, small, strict=True)
        ),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--points", type=int, default=80_000)
    print_table(compare(parser.parse_args().points))
