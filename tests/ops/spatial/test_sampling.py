import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stratformer.errors import InputError
from stratformer.ops import farthest_point_sample
from tests.ops.geometry_cases import SHAPES, cloud, clouds, farthest_by_definition, kernels  # noqa: F401

pytestmark = pytest.mark.usefixtures("kernels")


@given(clouds(), st.sampled_from([0, 0.25, 1]))
def test_picks_follow_the_definition(points, share):
    xyz, offsets = points
    counts = [int(share * size) for size in offsets.diff().tolist()]
    assert torch.equal(farthest_point_sample(xyz, offsets, counts), farthest_by_definition(xyz, offsets, counts))


@pytest.mark.parametrize("shape", SHAPES)
def test_picks_follow_the_definition_in_a_deep_tree(shape):
    xyz, offsets = cloud(shape, [4500])
    assert torch.equal(farthest_point_sample(xyz, offsets, [400]), farthest_by_definition(xyz, offsets, [400]))


def test_georeferenced_float64_keeps_its_precision():
    xyz, offsets = cloud("cube", [200])
    far = xyz.double() * 0.01 + 6e6
    assert torch.equal(farthest_point_sample(far, offsets, [50]), farthest_by_definition(far, offsets, [50]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int32])
def test_takes_strided_tensors_of_any_dtype_and_int32_offsets(dtype):
    xyz = (torch.rand(3, 80, generator=torch.Generator().manual_seed(0)) * 50).to(dtype).T[::2]
    offsets, counts = torch.tensor([0, 15, 40], dtype=torch.int32), torch.tensor([15, 9], dtype=torch.int32)
    picks = farthest_point_sample(xyz, offsets, counts)
    assert picks.dtype == torch.int64
    assert torch.equal(picks, farthest_by_definition(xyz, offsets, [15, 9]))


def test_no_scenes_give_no_picks():
    assert farthest_point_sample(torch.empty(0, 3), torch.tensor([0]), []).shape == (0,)


@pytest.mark.parametrize(
    ("xyz", "offsets", "counts", "message"),
    [
        (torch.zeros(4, 3), [0, 1, 4], [2, 1], "cannot pick 2 points from scene 0, which has 1"),
        (torch.zeros(4, 3), [0, 4], [-1], "cannot pick -1"),
        (torch.zeros(4, 3), [0, 4], [1, 1], "one entry for each of the 1 scenes"),
        (torch.zeros(4, 3), [0, 4], [1.5], "counts must be a vector of integers"),
        (torch.zeros(4, 3), [0, 5], [1], "end at the number of rows"),
        (torch.zeros(4, 3), [1, 4], [1], "start at 0"),
        (torch.zeros(4, 3), [0, 9, 4], [1, 1], "never fall"),
        (torch.zeros(4, 2), [0, 4], [1], r"shape \[N, 3\]"),
        (torch.tensor([[0, 0, 0], [0, torch.nan, 0]]), [0, 2], [1], "not finite, the first at row 1"),
        (torch.tensor([[0, 0, -torch.inf]]), [0, 1], [1], "not finite"),
        (torch.full((1, 3), 1e200, dtype=torch.float64), [0, 1], [1], "too large"),
    ],
)
def test_bad_input_is_named(xyz, offsets, counts, message):
    with pytest.raises(InputError, match=message):
        farthest_point_sample(xyz, torch.tensor(offsets), counts)
