"""The structures of csrc/attention/api.h, field by field. They hold bare pointers: keep their tensors alive."""

import ctypes
from ctypes import c_double, c_int64, c_void_p

import torch
from torch import Tensor

from stratformer.ops.attention.backends.problem import Groups


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Rows(ctypes.Structure):
    _fields_ = [("data", c_void_p), *_fields(c_int64, "row_stride head_stride width")]


class Lists(ctypes.Structure):
    _fields_ = [*_fields(c_void_p, "offsets index"), *_fields(c_int64, "index_length num_rows")]


class Pattern(ctypes.Structure):
    _fields_ = [*_fields(Lists, "queries keys"), *_fields(c_int64, "num_groups num_heads pair_capacity")]


class Tables(ctypes.Structure):
    _fields_ = _fields(c_void_p, "query key value")


class Attention(ctypes.Structure):
    _fields_ = [
        ("pattern", Pattern),
        *_fields(Rows, "q k v"),
        ("tables", Tables),
        *_fields(c_void_p, "query_xyz key_xyz bias mask query_rank key_rank"),
        *_fields(c_int64, "num_bins bias_heads mask_heads causal seed drop_threshold"),
        *_fields(c_double, "scale position_offset inverse_step keep_scale"),
    ]


class AttentionGradients(ctypes.Structure):
    _fields_ = [*_fields(Rows, "q k v"), ("tables", Tables), ("bias", c_void_p)]


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def readable(tensor: Tensor) -> Tensor:
    """[N, H, D] as the kernels read it: float32 with a contiguous last axis. Copies only if it must."""
    tensor = tensor.to(torch.float32)
    return tensor if tensor.stride(2) == 1 else tensor.contiguous()


def rows(tensor: Tensor) -> Rows:
    return Rows(tensor.data_ptr(), tensor.stride(0), tensor.stride(1), tensor.shape[2])


def pattern(groups: Groups, heads: int) -> Pattern:
    return Pattern(
        _lists(groups.query_offsets, groups.query_index, groups.num_queries),
        _lists(groups.key_offsets, groups.key_index, groups.num_keys),
        min(len(groups.query_offsets), len(groups.key_offsets)) - 1,
        heads,
        groups.num_pairs,
    )


def _lists(offsets: Tensor, index: Tensor | None, num_rows: int) -> Lists:
    if index is not None and len(index) == 0:  # Its null pointer would read as "the rows in order".
        return Lists(offsets.data_ptr(), offsets.data_ptr(), 0, num_rows)
    return Lists(offsets.data_ptr(), address(index), 0 if index is None else len(index), num_rows)
