"""Contextual relative position encoding: coordinates and the tables that they index."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(eq=False)
class RelativePosition:
    """Positions for `sparse_attention`.

    On each axis a pair falls into bin `clamp(floor(((xq - xk) + offset) * float32(1 / step)), 0, L - 1)`, computed in
    float32. A table's entry for the pair is the sum of its three bins' rows. With Tq, Tk and Tv those entries, the
    logit gains `scale * q . Tq + k . Tk` and the value gains Tv.

    Args:
        query_xyz: [Nq, 3] coordinates. They get no gradient.
        key_xyz: [Nk, 3] coordinates.
        offset: added to coordinate differences so that the lowest falls into bin 0.
        step: the width of a bin.
        query_table: [L, H, D, 3], optional like the others; all share one L.
        key_table: [L, H, D, 3].
        value_table: [L, H, Dv, 3].
        bias_table: [L, H, 3]; its entry is added to the logit as it is, as in Point Transformer V3.
    """

    query_xyz: Tensor
    key_xyz: Tensor
    offset: float
    step: float
    query_table: Tensor | None = None
    key_table: Tensor | None = None
    value_table: Tensor | None = None
    bias_table: Tensor | None = None
