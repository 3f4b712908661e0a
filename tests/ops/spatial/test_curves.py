import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stratformer.errors import InputError
from stratformer.ops import curve_codes, curve_order, patch_pattern
from stratformer.ops.spatial.curves import CURVES, MAX_DEPTH, _plain_codes
from tests.ops.geometry_cases import kernels  # noqa: F401

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.mark.parametrize(("depth", "codes"), [(3, [349, 235, 406, 178]), (4, [349, 235, 306, 388])])
def test_the_codes_of_point_transformer_v3(depth, codes):
    assert [curve_codes(np.array([[5, 2, 7]]), curve, depth)[0] for curve in CURVES] == codes


@pytest.mark.parametrize("curve", CURVES[2:])
def test_a_hilbert_curve_visits_every_cell_by_single_steps(curve):
    cells = np.indices((16, 16, 16)).reshape(3, -1).T
    codes = curve_codes(cells, curve, 4)
    assert np.array_equal(np.sort(codes), np.arange(16**3))
    assert (np.abs(np.diff(cells[codes.argsort()], axis=0)).sum(axis=1) == 1).all()


@given(st.sampled_from(CURVES), st.integers(0, MAX_DEPTH), st.integers(0, 70))
def test_codes_follow_their_definition_at_every_depth(curve, depth, count):
    cells = np.random.default_rng(count).integers(2**depth, size=(count, 3))
    expected = _plain_codes(cells, "hilbert" in curve, "trans" in curve, depth)
    assert np.array_equal(curve_codes(cells, curve, depth), expected)


def test_each_scene_is_sorted_at_its_own_depth():
    cells = np.random.default_rng(0).integers(8, size=(30, 3))
    first, last = (
        curve_codes(*part).argsort(kind="stable") for part in [(cells[:9], "hilbert", 3), (cells[9:], "hilbert", 4)]
    )
    assert curve_order(cells, [0, 9, 9, 30], "hilbert", [3, 0, 4]).tolist() == [*first, *(9 + last)]


def test_the_last_patch_attends_to_the_last_rows_of_its_scene():
    order = np.arange(13)[::-1]
    pattern = patch_pattern(order, [0, 2, 2, 9, 13], 4)
    groups = [
        (range(2), range(2)),
        (range(2, 6), range(2, 6)),
        (range(6, 9), range(5, 9)),
        (range(9, 13), range(9, 13)),
    ]
    expected = [[order[query], order[key]] for queries, keys in groups for query in queries for key in keys]
    assert np.column_stack(pattern.pairs()).tolist() == expected


@pytest.mark.parametrize(
    ("cell", "curve", "depth"), [(8, "z", 3), (-1, "z", 3), (0.5, "z", 3), (0, "peano", 3), (0, "z", MAX_DEPTH + 1)]
)
def test_what_no_curve_covers_is_refused(cell, curve, depth):
    with pytest.raises(InputError):
        curve_codes(np.full((1, 3), cell), curve, depth)
