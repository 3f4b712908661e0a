"""Sparse attention and point-cloud geometry as functions. They need only torch and NumPy."""

from stratformer.ops.attention.function import sparse_attention
from stratformer.ops.attention.pairs import pair_aggregate, pair_scores, pair_softmax
from stratformer.ops.convolution.function import sparse_conv
from stratformer.ops.rotary import rotate_qk
from stratformer.ops.spatial.curves import curve_codes, curve_order, patch_pattern
from stratformer.ops.spatial.grids import grid_pool, voxel_neighbours
from stratformer.ops.spatial.neighbours import knn, radius_neighbours
from stratformer.ops.spatial.sampling import farthest_point_sample
from stratformer.structures.pattern import AttentionPattern
from stratformer.structures.position import RelativePosition

__all__ = [
    "AttentionPattern",
    "RelativePosition",
    "curve_codes",
    "curve_order",
    "farthest_point_sample",
    "grid_pool",
    "knn",
    "pair_aggregate",
    "pair_scores",
    "pair_softmax",
    "patch_pattern",
    "radius_neighbours",
    "rotate_qk",
    "sparse_attention",
    "sparse_conv",
    "voxel_neighbours",
]
