"""Count the kernels that a GPU would launch in a forward and backward pass, without a GPU.

python scripts/count_launches.py [s3dis ptv3 ...]

The model runs on meta tensors, which hold no values, so a read on the host would raise. A launch is a Triton kernel or
a torch op that writes a tensor; a few of those, such as a sort, are several kernels on a device.
"""

import argparse
import os
from collections import Counter
from types import SimpleNamespace
from typing import Any
from unittest import mock

os.environ.pop("TRITON_INTERPRET", None)

import torch
from benchmarks.harness import room
from torch.utils._python_dispatch import TorchDispatchMode

from stratformer import PointBatch
from stratformer.models import SemanticSegmenter
from stratformer.ops.attention import op
from stratformer.ops.attention.backends import triton as backend
from stratformer.ops.convolution import triton as convolution
from stratformer.training.config.command import compose

POINTS, CLASSES, H100_PROGRAMS = 80_000, 13, 528
# What our registered ops run on a GPU; meta tensors would get their shapes alone.
BODIES: dict[str, Any] = {
    "attention": op._forward,
    "attention_backward": op._backward,
    "sparse_conv": lambda *values: convolution.convolve(*values[:-1]),
    "sparse_conv_weight_gradient": lambda *values: convolution.weight_gradient(*values[:-1]),
}


class Launches(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name = function.overloadpacket.__name__
        if name in BODIES:
            with self:
                return BODIES[name](*arguments)
        if not (function.is_view or "empty" in name or name == "_unsafe_view"):
            self.counts[name] += 1
        return function(*arguments, **keywords or {})


def count(preset: str) -> Counter[str]:
    backbone = compose("train", [f"model/backbone={preset}", "data.voxel_size=0.04"])["model"]["backbone"]
    model, (xyz, rgb) = SemanticSegmenter(6, CLASSES, backbone), room(POINTS)
    batch = PointBatch(xyz, torch.cat([rgb, xyz], dim=1), torch.tensor([0, POINTS]))
    if model.geometry_builder is not None:
        batch.geometry = model.geometry_builder(batch.xyz, batch.offsets)
    model, batch, launches = model.to("meta"), batch.to("meta"), Launches()
    with (
        mock.patch.object(op, "choose_backend", lambda *_: SimpleNamespace(module=backend)),
        mock.patch.object(torch, "autocast"),
        mock.patch.object(backend.plan, "resident_programs", lambda _: H100_PROGRAMS),
        mock.patch.object(backend.launching, "launch", lambda *_, **__: launches.counts.update(["triton"])),
        launches,
    ):
        model(batch).sum().backward()
    return launches.counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("presets", nargs="*", default=["s3dis", "ptv3"], help="of model/backbone")
    for preset in parser.parse_args().presets:
        counts = count(preset)
        print(f"{preset}: {counts.total()};", ", ".join(f"{name} {number}" for name, number in counts.most_common(20)))
