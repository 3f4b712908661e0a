import numpy as np
import pytest

from stratformer.checkpoint.settings import Tiling
from stratformer.inference.instances.merging import InstanceMerger
from stratformer.inference.tiles.tiling import Box, plan_tiles

SIDE = 40
CENTRES = np.indices((SIDE, SIDE, 1)).reshape(3, -1).T + 0.5


def merged(truth, see=lambda number, ids: ids, max_points=800):
    """Cuts the floor plan `truth` into tiles. Each reports `see(its number, its true ids)`, numbered in its own way."""
    tiles = list(plan_tiles(CENTRES, Box.of_scene(np.full(3, 0.5), CENTRES.max(axis=0), 0), Tiling(max_points)))
    assert len(tiles) >= 4
    merger = InstanceMerger()
    for number, tile in enumerate(tiles):
        ids = see(number, truth.ravel()[tile.voxels])
        present = np.random.default_rng(number).permutation(np.unique(ids[ids >= 0]))
        local = np.full(len(ids), -1)
        for index, value in enumerate(present):
            local[ids == value] = index
        merger.add_tile(tile.voxels, tile.owned, local, present % 3, np.outer(1 / (1 + present), [1, 0.5]))
    result = merger.merge()
    return result.of_claim[merger.owners_claims(0, SIDE * SIDE)].reshape(SIDE, SIDE), result


def floor_plan(*objects):
    truth = np.full((SIDE, SIDE), -1)
    for number, (x0, x1, y0, y1) in enumerate(objects):
        truth[x0:x1, y0:y1] = number
    return truth


@pytest.mark.parametrize("max_points", [800, 150])
@pytest.mark.parametrize(
    "objects",
    [
        pytest.param([(12, 28, 12, 28)], id="one object over four tiles"),
        pytest.param([(10, 20, 5, 15), (20, 30, 5, 15)], id="two touch exactly at the seam"),
        pytest.param([(10, 21, 12, 28), (21, 30, 12, 28)], id="two touch beside the seam"),
        pytest.param([(10, 20, 10, 20), (20, 30, 10, 20), (10, 20, 20, 30), (20, 30, 20, 30)], id="four at a corner"),
        pytest.param([(0, 40, 19, 21), (3, 5, 3, 5)], id="long and small"),
        pytest.param([], id="none"),
    ],
)
def test_perfect_tiles_give_the_true_objects(objects, max_points):
    truth = floor_plan(*objects)
    instances, result = merged(truth, max_points=max_points)
    np.testing.assert_array_equal(instances, truth)  # The scores fall with the true id, and so do the merged ids.
    np.testing.assert_array_equal(result.classes, np.arange(len(objects)) % 3)
    np.testing.assert_allclose(result.scores, 1 / (1 + np.arange(len(objects))), rtol=1e-6)


def test_a_tile_that_joins_the_sliver_in_its_margin_does_not_join_the_objects():
    truth = floor_plan((8, 20, 2, 12), (20, 32, 2, 12))
    instances, _ = merged(truth, lambda number, ids: np.minimum(ids, 0) if number == 0 else ids)
    np.testing.assert_array_equal(instances, truth)


def test_a_tile_that_misses_an_object_joins_nothing():
    truth = floor_plan((8, 26, 2, 12), (26, 32, 2, 12))
    instances, _ = merged(truth, lambda number, ids: np.full_like(ids, -1) if number == 0 else ids)
    truth[:20] = -1
    np.testing.assert_array_equal(instances, truth)
