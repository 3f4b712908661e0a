import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stratformer.ops.scenes import scene_matmul, scene_of_rows, scene_outer, tiled_matmul, tiled_outer
from stratformer.ops.spatial.sampling import farthest_point_sample
from stratformer.ops.spatial.seeds import farthest_seeds, stepwise_seeds

scene_sizes = st.lists(st.sampled_from([0, 1, 2, 17, 255, 256, 257, 600]), min_size=1, max_size=4)


def offsets_of(sizes, dtype=torch.int64):
    return torch.tensor([0, *sizes]).cumsum(0).to(dtype)


@settings(max_examples=30)
@given(scene_sizes, st.sampled_from([torch.int32, torch.int64]))
def test_products_on_the_host_and_device_paths_equal_a_loop_over_scenes(sizes, dtype):
    torch.manual_seed(0)
    offsets = offsets_of(sizes, dtype)
    rows, other = torch.randn(sum(sizes), 5).double(), torch.randn(sum(sizes), 3).double()
    matrices = torch.randn(len(sizes), 3, 5).double().mT
    products = torch.cat([part @ matrix for part, matrix in zip(rows.split(sizes), matrices, strict=True)])
    outers = torch.stack([left.T @ right for left, right in zip(rows.split(sizes), other.split(sizes), strict=True)])
    for matmul, outer in ((scene_matmul, scene_outer), (tiled_matmul, tiled_outer)):
        torch.testing.assert_close(matmul(rows, matrices, offsets), products)
        torch.testing.assert_close(outer(rows, other, offsets), outers)
    assert torch.equal(scene_of_rows(offsets, sum(sizes)), torch.repeat_interleave(torch.tensor(sizes)))


@pytest.mark.parametrize(("op", "shape"), [(scene_matmul, (3, 4, 2)), (scene_outer, (6, 2))])
def test_products_are_registered_and_differentiable_twice(op, shape):
    inputs = (torch.randn(6, 4).double().requires_grad_(), torch.randn(shape).double().requires_grad_())
    offsets = offsets_of([4, 0, 2])
    torch.library.opcheck(op, (*inputs, offsets))
    assert torch.autograd.gradcheck(op, (*inputs, offsets))
    assert torch.autograd.gradgradcheck(op, (*inputs, offsets))


def test_products_keep_their_precision_under_autocast():
    inputs = torch.randn(6, 4), torch.randn(1, 4, 2), offsets_of([6])
    with torch.autocast("cpu", torch.bfloat16):
        products = scene_matmul(*inputs)
    assert torch.equal(products, scene_matmul(*inputs))


@settings(max_examples=30)
@given(scene_sizes, st.sampled_from([0.0, 0.05, 0.6, 1.0]), st.integers(1, 20))
def test_seeds_are_the_farthest_points_among_the_eligible_on_both_paths(sizes, share, count):
    torch.manual_seed(0)
    offsets = offsets_of(sizes)
    xyz = torch.randint(4, (sum(sizes), 3)).float()  # full of ties and duplicates
    eligible = torch.rand(sum(sizes)) < share
    expected = torch.full((len(sizes), count), -1)
    for picks, rows in zip(expected, torch.arange(sum(sizes)).split(sizes), strict=True):
        rows = rows[eligible[rows]]
        found = min(count, len(rows))
        picks[:found] = rows[farthest_point_sample(xyz[rows], offsets_of([len(rows)]), torch.tensor([found]))]
    assert torch.equal(farthest_seeds(xyz, offsets, eligible, count), expected)
    assert torch.equal(stepwise_seeds(xyz, offsets, eligible, count), expected)


def test_seeds_are_registered():
    torch.library.opcheck(farthest_seeds, (torch.randn(9, 3), offsets_of([7, 2]), torch.rand(9) < 0.8, 4))


def test_the_device_paths_read_no_value():
    rows, offsets = torch.empty(700, 3, device="meta"), torch.empty(4, dtype=torch.int64, device="meta")
    assert tiled_matmul(rows, torch.empty(3, 3, 8, device="meta"), offsets).shape == (700, 8)
    assert tiled_outer(rows, rows, offsets).shape == (3, 3, 3)
    assert stepwise_seeds(rows, offsets, rows[:, 0] > 0, 5).shape == (3, 5)
