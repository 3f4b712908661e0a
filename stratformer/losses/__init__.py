"""Training losses: `criterion(output, batch)` gives named terms, with their weighted sum under "loss"."""

from stratformer.losses.panoptic import PanopticLoss
from stratformer.losses.semantic import SemanticLoss

__all__ = ["PanopticLoss", "SemanticLoss"]
