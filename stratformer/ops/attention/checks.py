"""Checks of attention's arguments. They read shapes, dtypes and devices only, so they trace and never wait."""

import operator

import torch
from torch import Tensor

from stratformer.structures.checks import check_same_device
from stratformer.structures.pattern import AttentionPattern
from stratformer.structures.position import RelativePosition

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_tensor(name: str, tensor: Tensor, *shape: int | str, floating: bool = True) -> None:
    """Raise unless `tensor` has this shape, in which a word stands for any size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if floating and tensor.dtype not in _FLOATS:
        raise TypeError(f"{name} must have dtype float32, bfloat16, float16 or float64, got {tensor.dtype}")
    fits = tensor.dim() == len(shape)
    for axis in range(len(shape)):
        fits = fits and (isinstance(shape[axis], str) or tensor.shape[axis] == shape[axis])
    if not fits:
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(tensor.shape)}")


def check_pattern(pattern: AttentionPattern) -> None:
    if not isinstance(pattern, AttentionPattern):
        raise TypeError(f"pattern must be an AttentionPattern, got {type(pattern).__name__}")


def integer_lists(pattern: AttentionPattern) -> list[Tensor | None]:
    """The pattern's offsets and indices as contiguous int64, which they are unless someone replaced them."""
    lists = pattern.query_offsets, pattern.query_index, pattern.key_offsets, pattern.key_index
    return [None if integers is None else integers.long().contiguous() for integers in lists]


def ranks(pattern: AttentionPattern) -> tuple[Tensor | None, Tensor | None]:
    if pattern.query_rank is None or pattern.key_rank is None:
        return None, None
    check_tensor("query_rank", pattern.query_rank, pattern.num_queries, floating=False)
    check_tensor("key_rank", pattern.key_rank, pattern.num_keys, floating=False)
    return pattern.query_rank, pattern.key_rank


def check_rows(name: str, tensor: Tensor, count: int, role: str) -> None:
    if tensor.shape[0] != count:
        raise ValueError(f"{name} has {tensor.shape[0]} rows but the pattern was built for {count} {role}")


def check_queries_and_keys(q: Tensor, k: Tensor, pattern: AttentionPattern) -> None:
    check_pattern(pattern)
    check_tensor("q", q, "Nq", "H", "D")
    check_tensor("k", k, "Nk", q.shape[1], q.shape[2])
    check_rows("q", q, pattern.num_queries, "queries")
    check_rows("k", k, pattern.num_keys, "keys")
    check_same_device(q=q, k=k, pattern=pattern.query_offsets)


def common_dtype(**tensors: Tensor) -> torch.dtype:
    """The one dtype of these tensors. Under autocast a mix is expected, and gives the autocast dtype."""
    first, *others = tensors.values()
    if all(other.dtype == first.dtype for other in others):
        return first.dtype
    if torch.is_autocast_enabled(first.device.type):
        return torch.get_autocast_dtype(first.device.type)
    found = ", ".join(f"{name} is {tensor.dtype}" for name, tensor in tensors.items())
    raise TypeError(f"the inputs must have one dtype, but {found}")


def check_position(position: RelativePosition, q: Tensor, v: Tensor) -> None:
    if not isinstance(position, RelativePosition):
        raise TypeError(f"position must be a RelativePosition or None, got {type(position).__name__}")
    if not (0 < position.step < float("inf") and abs(position.offset) < float("inf")):
        raise ValueError(f"position needs a finite offset and a step above 0, got {position.offset}, {position.step}")
    check_tensor("query_xyz", position.query_xyz, q.shape[0], 3, floating=False)
    check_tensor("key_xyz", position.key_xyz, v.shape[0], 3, floating=False)
    tables = {"query_table": position.query_table, "key_table": position.key_table, "value_table": position.value_table}
    tables["bias_table"] = position.bias_table
    num_bins: int | str = "L"
    for name, table in tables.items():
        if table is not None:
            channels = () if name == "bias_table" else (v if name == "value_table" else q).shape[2:]
            check_tensor(name, table, num_bins, q.shape[1], *channels, 3)
            num_bins = table.shape[0]
            if num_bins == 0:
                raise ValueError(f"{name} needs at least one bin, got shape {list(table.shape)}")
    check_same_device(q=q, query_xyz=position.query_xyz, key_xyz=position.key_xyz, **tables)


def per_pair(name: str, values: Tensor, pattern: AttentionPattern, heads: int, floating: bool) -> Tensor:
    """Check a [pairs] or [pairs, H] tensor and return it as [pairs, 1 or H] in group order."""
    pairs = "pairs" if pattern._pair_extent is None else pattern.num_pairs
    if isinstance(values, Tensor) and values.dim() > 1:
        check_tensor(name, values, pairs, 1 if values.shape[1] == 1 else heads, floating=floating)
    else:
        check_tensor(name, values, pairs, floating=floating)
        values = values[:, None]
    check_same_device(pattern=pattern.query_offsets, **{name: values})
    return pattern._to_group_order(values)


def scale_or_default(scale: float | None, q: Tensor) -> float:
    if scale is None:
        # operator.index pins a symbolic head size: ops cannot take a symbolic float.
        return max(operator.index(q.shape[2]), 1) ** -0.5
    return float(scale)
