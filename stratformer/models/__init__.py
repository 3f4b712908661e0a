"""Networks. They take plain arguments, which a checkpoint can store."""

from stratformer.models.backbones.interface import BackboneOutput, LevelFeatures
from stratformer.models.backbones.serialized.network import SerializedBackbone
from stratformer.models.backbones.serialized.pointcept import from_pointcept_weights
from stratformer.models.backbones.stratified.network import StratifiedBackbone
from stratformer.models.backbones.stratified.original import from_original_weights
from stratformer.models.heads.decoder.output import PanopticOutput, QueryPrediction
from stratformer.models.panoptic import PanopticSegmenter
from stratformer.models.semantic import SemanticSegmenter

__all__ = [
    "BackboneOutput",
    "LevelFeatures",
    "PanopticOutput",
    "PanopticSegmenter",
    "QueryPrediction",
    "SemanticSegmenter",
    "SerializedBackbone",
    "StratifiedBackbone",
    "from_original_weights",
    "from_pointcept_weights",
]
