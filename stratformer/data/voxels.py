"""Which point stands for each voxel."""

from collections.abc import Sequence

import numpy as np

from stratformer.data.features.base import Feature
from stratformer.ops.spatial.voxels import voxel_sample

_NEAR_CENTRE = np.array([0.5031, 0.4957, 0.5013])  # off the centre, so that points of a regular grid do not tie


def choose_points(
    position: np.ndarray, layered: Sequence[tuple[Feature, np.ndarray]], central: bool, pick: int | np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """See `Preprocessing.sample_voxels`.

    Args:
        position: [n, 3] in voxels from the grid's corner. It is overwritten.
        layered: the features that have strata, each with its values.
    """
    layers, priority = [], None
    for feature, values in layered:
        layers.append(strata := feature.strata(values).reshape(-1))
        position *= np.where(np.isin(np.arange(8), feature.coarse_strata), 0.5, 1).take(strata)[:, None]
    cells = np.floor(position)
    if isinstance(pick, np.random.Generator):
        priority = pick.random(len(cells))
    elif central:
        position -= cells
        position -= _NEAR_CENTRE
        priority = np.einsum("ij,ij->i", position, position)
    for strata in layers:  # Each stratum gets a layer of cells of its own.
        cells[:, 2] = 8 * cells[:, 2] + strata
    rows, voxel_of_point = voxel_sample(cells, 1.0, np.zeros(3), priority)
    if not isinstance(pick, np.random.Generator) and pick:
        counts = np.bincount(voxel_of_point)
        order = np.lexsort([voxel_of_point] if priority is None else [priority, voxel_of_point])
        rows = order[np.cumsum(counts) - counts + pick % counts]
    return rows, voxel_of_point
