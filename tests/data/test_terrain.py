import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from stratformer.data.features.terrain import Terrain, cells, evidence, sheets
from stratformer.data.preprocessing import Preprocessing
from stratformer.errors import InputError


def hillside(rng, width, depth, density):
    xy = rng.random((int(width * depth * density), 2)) * [width, depth]
    return np.round(np.column_stack([xy, 0.5 * xy[:, 0] + 2 * np.sin(xy[:, 1] / 9)]), 2)


def fit(*pieces):
    return Terrain(views=1).fit(pieces, np.concatenate(pieces).min(axis=0))


@given(st.integers(0, 1000), st.integers(1, 300), st.integers(1, 4))
def test_candidates_are_the_lowest_a_low_and_the_highest_point_however_the_rows_are_dealt(seed, count, pieces):
    rng = np.random.default_rng(seed)
    x, y, z = rng.integers([0, 0, -5000], [300, 200, 5000], (count, 3)).T
    kept = [cells.essentials(keys) for keys in np.array_split(cells.pack(x, y, z), pieces)]
    raster, _ = cells.rasterise(np.sort(np.concatenate(kept)), (3, 2))
    for column, row in np.ndindex(3, 2):
        heights = np.sort(z[(x // 100 == column) & (y // 100 == row)]) / 100
        assert raster.counts[column, row] == min(len(heights), 9)
        if len(heights):
            expected = heights[[0, (min(len(heights), 9) - 1) // 2, -1]]
            np.testing.assert_allclose(raster.points[:, 2, column, row], expected, atol=1e-5)


@pytest.mark.parametrize("radius", [1, 2, 5, 24])
def test_openings_equal_those_of_scipy(radius):
    surface = np.random.default_rng(0).random((31, 17))
    expected = ndimage.grey_opening(surface, 2 * radius + 1, mode="nearest")
    np.testing.assert_array_equal(evidence.opening(surface, radius), expected)


def test_heights_follow_a_steep_hillside_across_sheets_and_pieces():
    rng = np.random.default_rng(0)
    xyz = hillside(rng, 450, 24, 2)
    lifted = np.where(rng.random(len(xyz)) < 0.2, rng.uniform(3, 20, len(xyz)).round(2), 0)
    xyz[:, 2] += lifted
    values = fit(xyz)(xyz)
    errors = np.abs(values[:, sheets.COLUMNS.index("height")] - lifted)
    assert np.quantile(errors[lifted == 0], 0.99) < 0.1
    # A cell's terrain ends at its lowest ground point, so a crown downhill of that is off by up to the cell's rise.
    assert np.quantile(errors[lifted > 0], 0.99) < 0.55
    np.testing.assert_array_equal(fit(*np.array_split(rng.permutation(xyz), 3))(xyz), values)


@pytest.mark.parametrize("xyz", [[[0, 0, 0]], [[0, 0, 0], [0, 0, 50]], [[0, 0, 0], [3e6, -2e6, 900], [5, 0, 0]]])
def test_a_few_far_flung_points_get_finite_values(xyz):
    xyz = np.array(xyz, float)
    assert np.isfinite(Terrain().encode(fit(xyz)(xyz), xyz, 1.0)).all()


def test_own_weights_are_stored_and_their_path_is_not(tmp_path):
    state = {name: tensor + 1 for name, tensor in Terrain().state_dict().items()}
    torch.save(state, tmp_path / "own.ckpt")
    stored = Preprocessing(1.0, (f"terrain:{tmp_path / 'own.ckpt'}",)).to_dict()
    (tmp_path / "own.ckpt").unlink()
    assert stored["features"] == ["terrain"]
    torch.testing.assert_close(Preprocessing.from_dict(stored).parts[0].state_dict(), state)


def test_a_file_that_holds_no_weights_is_refused_by_name(tmp_path):
    (tmp_path / "notes.ckpt").write_text("no weights")
    with pytest.raises(InputError, match=r"notes\.ckpt cannot be read"):
        Terrain(str(tmp_path / "notes.ckpt")).state_dict()
