"""Sparse attention and point-cloud geometry as functions. They need only torch and NumPy."""

from stratformer.ops.attention import sparse_attention
from stratformer.structures.pattern import AttentionPattern
from stratformer.structures.position import RelativePosition

__all__ = ["AttentionPattern", "RelativePosition", "sparse_attention"]
