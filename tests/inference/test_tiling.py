import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stratformer.checkpoint.settings import Tiling
from stratformer.errors import InputError
from stratformer.inference.tiles.tiling import Box, plan_tiles


def tiles_of(cells, tiling):
    centres = np.unique(cells - cells.min(axis=0), axis=0) + 0.5
    return centres, list(plan_tiles(centres, Box.of_scene(np.full(3, 0.5), centres.max(axis=0), tiling.shift), tiling))


def plane(side):
    return np.indices((side, side, 1)).reshape(3, -1).T


@given(
    seed=st.integers(0, 99),
    count=st.integers(1, 400),
    extent=st.tuples(*[st.sampled_from([1, 2, 20, 10**6])] * 3),
    tiling=st.builds(Tiling, st.integers(30, 500), st.floats(0, 0.5), st.sampled_from([0, 3, 7.5, 1000])),
)
def test_each_voxel_has_one_owner_and_tiles_fit(seed, count, extent, tiling):
    centres, tiles = tiles_of(np.random.default_rng(seed).integers(extent, size=(count, 3)), tiling)
    owned = np.concatenate([tile.voxels[tile.owned] for tile in tiles])
    assert sorted(owned) == list(range(len(centres)))
    assert all(len(tile.voxels) <= tiling.max_points and tile.weights.min() > 0 for tile in tiles)


def test_a_scene_within_the_budget_is_one_tile():
    assert len(tiles_of(plane(30), Tiling(900))[1]) == 1
    assert len(tiles_of(plane(30), Tiling(899))[1]) == 2


def test_a_budget_of_one_voxel_ends():
    assert len(tiles_of(plane(4), Tiling(1))[1]) == 16


def test_a_tile_hands_over_to_its_neighbour_gradually():
    centres, (left, right) = tiles_of(plane(40), Tiling(1500, overlap=0.2))
    weights = np.zeros((2, len(centres)))
    weights[0, left.voxels], weights[1, right.voxels] = left.weights, right.weights
    share = (weights[0] / weights.sum(axis=0))[centres[:, 1] == 20.5]
    assert (share[0], share[-1]) == (1, 0)
    margin = 0.2 * (20 + 40) / 2
    assert np.diff(share).min() > -1 / margin and np.diff(share).max() <= 0


def test_a_shift_moves_the_cuts_and_keeps_the_width():
    def cuts(shift):
        centres, tiles = tiles_of(plane(64), Tiling(300, 0, shift))
        return {centres[tile.voxels, 0].min() - 0.5 for tile in tiles}

    assert cuts(0) == {0, 16, 32, 48}
    assert cuts(8) == {0, 8, 24, 40, 56}


def test_a_distant_stray_point_gets_a_tile_of_its_own():
    _, tiles = tiles_of(np.vstack([plane(10), [[10**7, 10**7, 0]]]), Tiling(1000))
    assert sorted(len(tile.voxels) for tile in tiles) == [1, 100]


def test_high_strays_do_not_cut_a_survey_into_layers():
    centres, tiles = tiles_of(np.vstack([plane(40), [[5, 5, 200]]]), Tiling(1000))
    assert all(centres[tile.voxels, 2].min() == 0.5 for tile in tiles)


@pytest.mark.parametrize(
    "bad", [{"max_points": 0}, {"max_points": 1.5}, {"overlap": 0.6}, {"overlap": "a"}, {"shift": -1}]
)
def test_bad_settings(bad):
    with pytest.raises(InputError, match=repr(*bad.values())):
        Tiling(**bad)
