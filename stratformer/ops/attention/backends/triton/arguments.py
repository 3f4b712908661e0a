"""What the kernels are called with. In device code `a` is an `Arguments` and `c` a `Constants`."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from stratformer.ops.attention.backends.problem import Problem
from stratformer.ops.attention.backends.triton.launching import precision
from stratformer.ops.attention.backends.triton.plan import TileShape, padded
from stratformer.ops.attention.backends.triton.tiles import INTERPRETED
from stratformer.structures.pattern import pair_offsets

_BFLOAT16_PARTS = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}  # that hold all of a dtype's digits


class Strided(NamedTuple):
    """[rows, H] or [rows, H, channels] with contiguous channels."""

    data: Tensor
    row_stride: int
    head_stride: int


class Arguments(NamedTuple):
    """A `Problem` for the device. Code for a field that is None is compiled out."""

    q: Strided
    k: Strided
    v: Strided
    mask: Strided | None
    bias: Strided | None
    query_table: Tensor | None  # [H, 3, L, D]
    key_table: Tensor | None
    value_table: Tensor | None
    query_offsets: Tensor
    query_index: Tensor | None
    key_offsets: Tensor
    key_index: Tensor | None
    pair_offsets: Tensor | None
    query_rank: Tensor | None
    key_rank: Tensor | None
    query_xyz: Tensor | None
    key_xyz: Tensor | None
    seed: Tensor | None
    num_heads: int
    num_bins: int
    drop_threshold: int
    keep_scale: float
    scale: float
    offset: float
    inverse_step: float


class Constants(NamedTuple):
    """Compile-time values, each a `tl.constexpr`. A leading B marks a block size."""

    D: Any
    DV: Any
    BD: Any
    BDV: Any
    BQ: Any
    BK: Any
    BL: Any
    MATRIX: Any
    PRECISION: Any
    PARTS: Any
    PART_TYPE: Any
    CAUSAL_BY_PLACE: Any


class Partials(NamedTuple):
    """The softmax state of each span of a split group, [slots, H, BQ] or [slots, H, BQ, BDV]."""

    starts: Tensor  # [groups], each group's first slot
    peak: Tensor
    total: Tensor
    weighted: Tensor


class Saved(NamedTuple):
    out: Strided
    grad_out: Strided
    lse: Tensor
    grad_lse: Tensor


class Sum(NamedTuple):
    """A gradient that many programs add to, [N, H, D]. See `backward_kernels.add_rows`."""

    total: Tensor | None
    largest: Tensor | None


def strided(tensor: Tensor) -> Strided:
    if tensor.dim() == 3 and tensor.stride(2) != 1:
        tensor = tensor.contiguous()
    return Strided(tensor, tensor.stride(0), tensor.stride(1) if tensor.shape[1] > 1 else 0)


def kernel_arguments(problem: Problem) -> Arguments:
    numbers_pairs = problem.mask is not None or problem.bias is not None or problem.seed is not None
    return Arguments(
        q=strided(problem.q),
        k=strided(problem.k),
        v=strided(problem.v),
        mask=None if problem.mask is None else strided(problem.mask.view(torch.uint8)),
        bias=None if problem.bias is None else strided(problem.bias),
        query_table=_packed(problem.query_table),
        key_table=_packed(problem.key_table),
        value_table=_packed(problem.value_table),
        query_offsets=problem.query_offsets,
        query_index=problem.query_index,
        key_offsets=problem.key_offsets,
        key_index=problem.key_index,
        pair_offsets=pair_offsets(problem.query_offsets, problem.key_offsets) if numbers_pairs else None,
        query_rank=problem.query_rank,
        key_rank=problem.key_rank,
        query_xyz=problem.query_xyz,
        key_xyz=problem.key_xyz,
        seed=problem.seed,
        num_heads=problem.q.shape[1],
        num_bins=problem.num_bins,
        drop_threshold=problem.drop_threshold,
        keep_scale=float(problem.keep_scale),
        scale=float(problem.scale),
        offset=float(problem.position_offset),
        inverse_step=float(problem.inverse_step),
    )


def kernel_constants(problem: Problem, shape: TileShape) -> Constants:
    width, value_width, dtype = problem.q.shape[2], problem.v.shape[2], problem.q.dtype
    values = Constants(
        D=width,
        DV=value_width,
        BD=padded(width),
        BDV=padded(value_width),
        BQ=shape.queries,
        BK=shape.keys,
        BL=shape.bins,
        MATRIX=shape.matrix,
        PRECISION=precision(problem.q),
        PARTS=_BFLOAT16_PARTS[dtype],
        PART_TYPE=tl.float32 if INTERPRETED else tl.bfloat16,
        CAUSAL_BY_PLACE=problem.causal and problem.query_rank is None,
    )
    return Constants(*map(tl.constexpr, values))


def _packed(table: Tensor | None) -> Tensor | None:
    """[L, H, D, 3] to [H, 3, L, D], so that a pair reads whole rows."""
    return None if table is None else table.permute(1, 3, 0, 2).contiguous()
