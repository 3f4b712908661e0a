"""What a panoptic model returns."""

from dataclasses import dataclass

from torch import Tensor


@dataclass
class QueryPrediction:
    """What the Q queries of each of B scenes predict at one step of the decoder.

    Attributes:
        class_logits: [B, Q, things + 1]. The last entry is "no object".
        mask_logits: float32 [N, Q], each point against the queries of its own scene.
        iou_logits: [B, Q], each mask's expected IoU with its object. None without IoU scores.
    """

    class_logits: Tensor
    mask_logits: Tensor
    iou_logits: Tensor | None = None


@dataclass
class PanopticOutput:
    """A batch's semantic and instance predictions, with rows in input order, and all that is needed to decode them.

    Attributes:
        semantic_logits: [N, classes].
        predictions: the last is the final one. The auxiliary ones before it exist in training mode only.
        used: bool [B, Q], False for the queries that a small scene has no seed for. Their predictions mean nothing.
        seeds: int64 [B, Q], the row that each query starts from, or -1. None for learned queries.
        centres: float32 [N, 3], where each point places the centre of its object. None without centre votes.
        segments: int64 [N], the superpoints, numbered across the batch. None if the decoder does not pool over them.
        xyz: float32 [N, 3], as in the batch.
        offsets: [B + 1], as in the batch.
        thing_classes: the semantic class of each column of `class_logits` but the last.
        voxel_size: in the unit of `xyz`.
    """

    semantic_logits: Tensor
    predictions: list[QueryPrediction]
    used: Tensor
    seeds: Tensor | None
    centres: Tensor | None
    segments: Tensor | None
    xyz: Tensor
    offsets: Tensor
    thing_classes: tuple[int, ...]
    voxel_size: float
