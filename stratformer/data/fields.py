"""A cloud's fields as the numbers that they mean: one per point, with "nothing" marked."""

import numpy as np

from stratformer.errors import InputError
from stratformer.structures.cloud import PointCloud

NOTHING = -1  # as a class, a code or an id


def scalar_field(cloud: PointCloud, name: str, source: str) -> np.ndarray:
    """Returns a field as [N], refusing one that has several values per point or is not numeric."""
    values = np.asarray(cloud.fields[name])
    if values.size != len(cloud.xyz) or values.dtype.kind not in "biuf":
        raise InputError(
            f"{source}: the field '{name}' must hold one number per point, but is {values.dtype} {list(values.shape)}."
        )
    return values.reshape(-1)


def whole_numbers(cloud: PointCloud, name: str, source: str) -> np.ndarray:
    """Returns a field of codes or ids as int64 [N], with -1 for its declared no-data value too."""
    values = scalar_field(cloud, name, source)
    nothing = cloud.missing(name)
    return np.where(nothing, NOTHING, as_ids(np.where(nothing, 0, values), source, f"'{name}'"))


def as_ids(values: np.ndarray, source: str, what: str) -> np.ndarray:
    """Casts to int64. Some programs store codes and ids as floats, with NaN or the largest float for none."""
    if values.dtype.kind == "f":
        values = np.where(np.abs(values) < np.float64(2**63), values, NOTHING)
        if (fractional := values != np.rint(values)).any():
            raise InputError(
                f"{source}: the field {what} must hold whole numbers, but one is {values[fractional][0]:g}. "
                "Check data.label_field and data.instance_field."
            )
    return values.astype(np.int64)


def describe_fields(cloud: PointCloud) -> str:
    """Says what a cloud has, for messages about what it lacks."""
    return f"its fields are {', '.join(cloud.fields)}" if len(cloud.fields) else "it has only coordinates"
