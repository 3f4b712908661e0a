"""Sparse attention and point-cloud geometry as functions. They need only torch and NumPy."""

from stratformer.ops.attention.function import sparse_attention
from stratformer.ops.attention.pairs import pair_aggregate, pair_scores, pair_softmax
from stratformer.ops.spatial.neighbours import knn, radius_neighbours
from stratformer.ops.spatial.sampling import farthest_point_sample
from stratformer.structures.pattern import AttentionPattern
from stratformer.structures.position import RelativePosition

__all__ = [
    "AttentionPattern",
    "RelativePosition",
    "farthest_point_sample",
    "knn",
    "pair_aggregate",
    "pair_scores",
    "pair_softmax",
    "radius_neighbours",
    "sparse_attention",
]
