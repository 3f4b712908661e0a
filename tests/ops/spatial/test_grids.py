from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stratformer.errors import InputError
from stratformer.ops import grid_pool, voxel_neighbours
from tests.ops.geometry_cases import kernels  # noqa: F401

pytestmark = pytest.mark.usefixtures("kernels")


@st.composite
def grids(draw):
    """Distinct cells of a few scenes that overlap in space, their offsets, and the scene of each row."""
    sizes = draw(st.lists(st.integers(0, 40), min_size=1, max_size=3))
    rng, corner = np.random.default_rng(sizes), draw(st.sampled_from([0, 2**21 - 14]))
    cells = [np.column_stack(np.unravel_index(rng.permutation(120)[:size], (4, 5, 6))) for size in sizes]
    return np.concatenate(cells) + corner, np.cumsum([0, *sizes]), np.repeat(np.arange(len(sizes)), sizes)


@given(grids(), st.sampled_from([1, 3, 5]))
def test_neighbours_are_the_occupied_voxels_of_the_same_scene(grid, size):
    cells, offsets, scenes = grid
    row_at = {(scene, *cell): row for row, (scene, cell) in enumerate(zip(scenes, cells.tolist(), strict=True))}
    steps = list(product(range(-(size // 2), size // 2 + 1), repeat=3))
    expected = [[row_at.get((scene, x + i, y + j, z + k), -1) for i, j, k in steps] for scene, x, y, z in row_at]
    assert voxel_neighbours(cells, offsets, size).tolist() == expected


@given(grids(), st.integers(1, 3))
def test_pooling_merges_the_rows_of_a_coarse_voxel(grid, stride):
    cells, offsets, scenes = grid
    children = {}
    for row, key in enumerate(np.column_stack([scenes, cells // stride]).tolist()):
        children.setdefault(tuple(key), []).append(row)
    pooled = grid_pool(cells, offsets, stride)
    coarse_scenes = np.repeat(np.arange(len(offsets) - 1), np.diff(pooled.offsets))
    assert np.column_stack([coarse_scenes, pooled.cells]).tolist() == list(map(list, children))
    assert pooled.children.tolist() == [rows + [-1] * (stride**3 - len(rows)) for rows in children.values()]
    means = pooled.mean(cells.astype(float))
    for parent, rows in enumerate(children.values()):
        assert (pooled.parents[rows] == parent).all()
        np.testing.assert_allclose(means[parent], cells[rows].mean(axis=0))


def test_rows_in_one_voxel_have_no_table_until_they_are_merged():
    cells = np.array([[1, 2, 3], [0, 0, 0], [1, 2, 3]])
    with pytest.raises(InputError, match="rows 0 and 2"):
        voxel_neighbours(cells, [0, 3])
    assert grid_pool(cells, [0, 3], stride=1).children.tolist() == [[0, 2], [1, -1]]
