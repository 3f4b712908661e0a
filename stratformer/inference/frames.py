"""From the arrays that a program has at hand, such as a depth camera's frame or a ROS message, to a cloud."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from stratformer.errors import InputError
from stratformer.structures.cloud import Fields, PointCloud


def cloud_from_arrays(points: Any, fields: Mapping[str, Any]) -> tuple[PointCloud, tuple[int, ...]]:
    """The rows as a cloud, and the shape that they had: [N] or [H, W].

    Args:
        points: coordinates [N, 3] or [H, W, 3], or records [N] or [H, W] with x, y, z and any other fields.
        fields: further arrays, which start with the same axes.
    """
    if np.ma.isMaskedArray(points) and not points.dtype.names:
        points = np.ma.filled(points.astype(np.float64), np.nan)
    xyz, arrays = _to_array(points), {}
    if xyz.dtype.names:
        columns = Fields({name: _to_array(xyz[name]) for name in xyz.dtype.names if xyz[name].dtype.kind in "biuf"})
        if not all(axis in columns for axis in "xyz"):
            raise InputError(f"The records need the fields x, y and z, but have {', '.join(xyz.dtype.names)}.")
        xyz = np.stack([columns.pop(axis) for axis in "xyz"], axis=-1)
        arrays = dict(columns)
    if xyz.ndim not in (2, 3) or xyz.shape[-1] != 3 or xyz.dtype.kind not in "iuf":
        raise InputError(f"The coordinates must be numbers, [N, 3] or [H, W, 3], not {xyz.dtype} {list(xyz.shape)}.")
    shape = xyz.shape[:-1]
    count = math.prod(shape)
    arrays |= {name: _to_array(values) for name, values in fields.items()}
    for name, values in arrays.items():
        if values.shape[: len(shape)] == shape:
            arrays[name] = values.reshape(count, *values.shape[len(shape) :])
        elif values.shape[:1] != (count,):
            raise InputError(f"Field {name!r} has the shape {list(values.shape)}; it must start with {list(shape)}.")
    return PointCloud(xyz.reshape(count, 3), arrays), shape


def rough_extent(xyz: np.ndarray) -> np.ndarray:
    """[3], of a sample of the finite points. NaN if there are none."""
    sample = xyz[:: len(xyz) // 997 + 1]
    sample = sample[np.isfinite(sample).all(axis=1)]
    return np.ptp(sample, axis=0) if len(sample) else np.full(3, np.nan)


def _to_array(values: Any) -> np.ndarray:
    array = values.detach().cpu().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)
    return array.astype(array.dtype.newbyteorder("="), copy=False)
