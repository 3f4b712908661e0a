"""A batch of scenes without padding."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from stratformer.errors import InputError
from stratformer.structures.transfer import Transferable


@dataclass
class PointBatch(Transferable):
    """The rows of several scenes laid end to end. Scene b owns rows `offsets[b]:offsets[b + 1]`.

    Attributes:
        xyz: float32 [N, 3], near the origin, in the unit of the model's voxel size.
        features: floating point [N, channels].
        offsets: int32 or int64 [scenes + 1], from 0 to N.
        geometry: the result of the model's `geometry_builder`. The model builds it when it is absent.
        labels: int64 [N] class indices, -1 where ignored.
        instances: int64 [N] object ids within the scene, -1 for none.
        superpoints: int64 [N] segment ids within the scene.
        names: one per scene, for messages.
        candidates: bool [N, classes]. A point whose label only narrows it down has the label -1 and its possible
            classes here; all other rows are False.
    """

    xyz: Tensor
    features: Tensor
    offsets: Tensor
    geometry: Any = None
    labels: Tensor | None = None
    instances: Tensor | None = None
    superpoints: Tensor | None = None
    names: tuple[str, ...] = ()
    candidates: Tensor | None = None

    def __post_init__(self) -> None:
        # Shapes only: reading values would make a GPU wait. Those are checked when the geometry is built.
        for name in ("xyz", "features", "offsets"):
            if not isinstance(getattr(self, name), Tensor):
                raise InputError(f"{name} must be a torch.Tensor, got {type(getattr(self, name)).__name__}")
        if self.xyz.ndim != 2 or self.xyz.shape[1] != 3:
            raise InputError(f"xyz must have shape [N, 3], got {list(self.xyz.shape)}")
        if self.features.ndim != 2 or self.features.shape[0] != self.num_points:
            raise InputError(f"features must have shape [{self.num_points}, channels], got {list(self.features.shape)}")
        if self.offsets.ndim != 1 or self.offsets.shape[0] == 0:
            raise InputError(f"offsets must have shape [scenes + 1], got {list(self.offsets.shape)}")
        for name in ("labels", "instances", "superpoints"):
            values = getattr(self, name)
            if values is not None and values.shape != (self.num_points,):
                raise InputError(f"{name} must have shape [{self.num_points}], got {list(values.shape)}")

    @property
    def num_points(self) -> int:
        return self.xyz.shape[0]

    @property
    def num_scenes(self) -> int:
        return self.offsets.shape[0] - 1
