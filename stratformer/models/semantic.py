"""A class for every point."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from stratformer.errors import InputError
from stratformer.models.backbones.interface import BACKBONES, BackboneOutput, GeometryFunction, with_geometry
from stratformer.models.heads.semantic import SemanticHead
from stratformer.settings import Count, checked, require
from stratformer.slots import KIND, TARGET, plain
from stratformer.structures.batch import PointBatch


class SemanticSegmenter(nn.Module):
    """A backbone and a head on its finest level. It maps a batch to logits [N, num_classes], in the batch's order.

    Args:
        backbone: its settings, with the `kind` of a built-in one (default: "stratified") or the `_target_` of your own.

    Attributes:
        arguments: the plain keyword arguments that build this model again.
    """

    @checked
    def __init__(self, in_channels: Count, num_classes: Count, backbone: Mapping[str, Any]) -> None:
        super().__init__()
        self.backbone = BACKBONES.build(plain(backbone), in_channels=in_channels)
        require(
            isinstance(self.backbone, nn.Module) and isinstance(getattr(self.backbone, "channels", 0), list | tuple),
            f"The backbone {type(self.backbone).__name__} must be an nn.Module that sets `self.channels` to a tuple "
            "with the width of each level, finest first.",
        )
        self.arguments: dict[str, Any] = {"in_channels": in_channels, "num_classes": num_classes}
        self.arguments["backbone"] = _by_kind(backbone)
        if hasattr(self.backbone, "semantic_head"):
            self.head = self.backbone.semantic_head(num_classes)
        else:
            self.head = SemanticHead(self.backbone.channels[0], num_classes)
        self.is_frozen = False

    @property
    def geometry_builder(self) -> GeometryFunction | None:
        """Maps (xyz, offsets) to `batch.geometry`, so that a data loader can do that work."""
        return getattr(self.backbone, "geometry_builder", None)

    def forward(self, batch: PointBatch) -> Any:
        return self._predict(batch, self._encode(batch))

    def with_features(self, batch: PointBatch) -> tuple[Any, Tensor]:
        """The output, and the backbone's features [N, C] of each point."""
        pyramid = self._encode(batch)
        return self._predict(batch, pyramid), pyramid.to_input_order(pyramid.levels[0].features)

    def block_parameters(self) -> set[str]:
        """The names of the parameters inside the backbone's blocks."""
        blocks: Iterable[nn.Module] = getattr(self.backbone, "block_modules", tuple)()
        inside = {id(parameter) for block in blocks for parameter in block.parameters()}
        return {name for name, parameter in self.named_parameters() if id(parameter) in inside}

    def undecayed_parameters(self) -> set[str]:
        """The names of biases, of norms' weights, and of what the parts exempt from weight decay."""
        exempt = {name for name, parameter in self.named_parameters() if parameter.ndim <= 1}
        for prefix, part in self.named_children():
            exempt.update(f"{prefix}.{name}" for name in getattr(part, "no_weight_decay", tuple)())
        return exempt

    def freeze_backbone(self) -> None:
        """From now on only the heads train. The backbone's norm statistics stay too, and it drops nothing."""
        self.is_frozen = True
        self.backbone.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Any:
        super().train(mode)
        if self.is_frozen:
            self.backbone.eval()
        return self

    def _encode(self, batch: PointBatch) -> BackboneOutput:
        if batch.features.shape[1] != (wanted := self.arguments["in_channels"]):
            raise InputError(f"the model takes {wanted} features per point, got {batch.features.shape[1]}")
        pyramid = self.backbone(with_geometry(batch, self.geometry_builder))
        shape = batch.num_points, self.backbone.channels[0]
        if not isinstance(pyramid, BackboneOutput) or pyramid.levels[0].features.shape != shape:
            raise InputError(
                f"The backbone {type(self.backbone).__name__} must return a BackboneOutput whose first level has "
                f"features of shape {list(shape)}: a row for each point, and `channels[0]` columns."
            )
        return pyramid

    def _predict(self, batch: PointBatch, pyramid: BackboneOutput) -> Any:
        return pyramid.to_input_order(self.head(pyramid.levels[0].features))


def _by_kind(backbone: Mapping[str, Any]) -> dict[str, Any]:
    """The description to store, in which a built-in backbone has its kind, however it was named."""
    settings = {key: plain(value) for key, value in backbone.items() if key not in (KIND, TARGET)}
    target = BACKBONES.locate(backbone)
    path = f"{target.__module__}:{target.__name__}"
    kind = next((kind for kind, home in BACKBONES.kinds.items() if home == path), None)
    return {TARGET: backbone[TARGET], **settings} if kind is None else {KIND: kind, **settings}
