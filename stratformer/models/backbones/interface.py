"""What a backbone is: an `nn.Module` built from `in_channels` and its settings, with `channels` per level, that maps a
`PointBatch` to a `BackboneOutput`.

It may also have:

- `geometry_builder`: a picklable `(xyz, offsets) -> batch.geometry`, which loader workers then run. If it has
  `on_voxel_grid = True`, they give it coordinates in which multiples of the voxel size bound their voxels;
- `block_modules()`: the modules that train at `optimizer.block_lr_scale`;
- `no_weight_decay()`: the names of further parameters that escape decay, besides biases and norms;
- `semantic_head(num_classes)`: a head in place of the default one, ending in an `nn.Linear`;
- `wiring_settings`: the settings that change what weights mean but not their shapes, which fine-tuning must keep;
- `optional_parts`: for each setting that may be null, the modules that it adds, which fine-tuning may start afresh;
- `rescale(factor)`: adapts weights that are lengths, after fine-tuning took them from another voxel size.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stratformer.settings import require
from stratformer.slots import Slot
from stratformer.structures.batch import PointBatch

GeometryFunction = Callable[[Tensor, Tensor], Any]

BACKBONES = Slot(
    "model.backbone",
    {
        "stratified": "stratformer.models.backbones.stratified.network:StratifiedBackbone",
        "serialized": "stratformer.models.backbones.serialized.network:SerializedBackbone",
    },
    default="stratified",
)


@dataclass
class LevelFeatures:
    """One level with n rows, sorted by scene.

    Attributes:
        features: [n, channels].
        xyz: float32 [n, 3].
        offsets: [scenes + 1].
        down: which rows of the next finer level these pool, for the query decoder. Either [n, k], each row's finer
            rows followed by -1, or, as grid pooling gives it, [finer rows], the row here of each finer one.
    """

    features: Tensor
    xyz: Tensor
    offsets: Tensor
    down: Tensor | None = None


@dataclass
class BackboneOutput:
    """A backbone's levels, finest first. Level 0 has a row for each row of the batch.

    Attributes:
        order: int64 [N], the batch's row for each row of level 0. None if they are in the same order.
        inverse: the inverse of that permutation. It is computed if it is left out.
    """

    levels: Sequence[LevelFeatures]
    order: Tensor | None = None
    inverse: Tensor | None = None

    def to_input_order(self, values: Tensor) -> Tensor:
        """Rearrange [N, ...] values of level 0 to match the rows of the batch."""
        if self.order is None:
            return values
        return values.index_select(0, self.order.argsort() if self.inverse is None else self.inverse)


def check_levels(channels: Sequence[int], depths: Sequence[int], heads: Sequence[int], prefix: str = "") -> None:
    """Require three lists of one length, in which each level's heads divide its channels."""
    require(
        0 < len(channels) == len(depths) == len(heads),
        f"{prefix}channels, {prefix}depths and {prefix}heads need one entry per level, "
        f"got {channels}, {depths} and {heads}",
    )
    for level, (width, count) in enumerate(zip(channels, heads, strict=True)):
        require(width % count == 0, f"{prefix}heads[{level}]={count} must divide {prefix}channels[{level}]={width}")


def with_geometry(batch: PointBatch, builder: GeometryFunction | None) -> PointBatch:
    """The batch with its geometry, which is built now unless a loader did."""
    if builder is None or batch.geometry is not None:
        return batch
    if torch.compiler.is_compiling():  # As a decorator, this would import the compiler for everybody.
        builder = torch.compiler.disable(partial(builder))
    return replace(batch, geometry=builder(batch.xyz, batch.offsets))
