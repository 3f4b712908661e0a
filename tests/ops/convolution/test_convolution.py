"""Every backend against torch's dense convolution in float64."""

import pytest
import torch
import torch.nn.functional as F

from stratformer.layers import SparseConv
from stratformer.ops import sparse_conv, voxel_neighbours
from stratformer.ops.convolution.function import _convolve
from tests.ops.conformance import IMPLEMENTATIONS, use_backend
from tests.ops.threads import threads

GRID = 12, 11, 10


def problem(rows, inputs, outputs, size):
    """Cells, their table, and x, weight, bias and the output's gradient."""
    torch.manual_seed(rows)
    cells = torch.stack(torch.unravel_index(torch.randperm(1320)[:rows], GRID), dim=1)
    layer = SparseConv(inputs, outputs, size)
    tensors = torch.randn(rows, inputs), layer.weight.detach(), layer.bias.detach(), torch.randn(rows, outputs)
    return cells, torch.from_numpy(voxel_neighbours(cells, [0, rows], size)), tensors


def with_gradients(convolve, *tensors):
    leaves = [tensor.clone().requires_grad_() for tensor in tensors[:3]]
    y = convolve(*leaves)
    return [result.double().cpu() for result in (y.detach(), *torch.autograd.grad(y, leaves, tensors[3]))]


def ours(table, tensors, name, device):
    def convolve(x, weight, bias):
        return sparse_conv(x, table.to(device), weight, bias, name)

    return with_gradients(convolve, *(tensor.to(device) for tensor in tensors))


def assert_equals_dense(results, cells, tensors, tolerance):
    def convolve(x, weight, bias):
        grid = x.new_zeros(*GRID, x.shape[1]).index_put(tuple(cells.T), x).permute(3, 0, 1, 2)
        return F.conv3d(grid, weight.permute(0, 4, 1, 2, 3), bias, padding="same").permute(1, 2, 3, 0)[tuple(cells.T)]

    for result, expected in zip(results, with_gradients(convolve, *(x.double() for x in tensors)), strict=True):
        scale = max([1, *expected.abs().flatten().tolist()])
        torch.testing.assert_close(result, expected, rtol=0, atol=tolerance * scale)


@pytest.fixture(params=[name for name in IMPLEMENTATIONS if name != "scatter"])
def backend(request, monkeypatch):
    return use_backend(request.param, monkeypatch)


@pytest.mark.parametrize("shape", [(0, 3, 4, 3), (1, 1, 1, 3), (30, 6, 20, 5), (150, 36, 17, 3), (40, 70, 130, 1)])
def test_values_and_gradients(backend, shape):
    cells, table, tensors = problem(*shape)
    assert_equals_dense(ours(table, tensors, *backend), cells, tensors, 1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_rounds_only_the_results(backend, dtype):
    cells, table, tensors = problem(60, 16, 16, 3)
    tensors = [tensor.to(dtype) for tensor in tensors]
    assert_equals_dense(ours(table, tensors, *backend), cells, tensors, torch.finfo(dtype).eps)


@pytest.mark.parametrize("shape", [(1300, 8, 24, 3), (90, 20, 100, 3)], ids=["many rows", "many channels"])
def test_results_do_not_depend_on_the_threads(shape, monkeypatch):
    backend, (cells, table, tensors) = use_backend("cpu", monkeypatch), problem(*shape)
    results = []
    for count in (1, 3):
        with threads(count):
            results.append(ours(table, tensors, *backend))
    assert_equals_dense(results[0], cells, tensors, 1e-5)
    assert all(map(torch.equal, *results))


def test_a_table_that_points_outside_is_never_followed(monkeypatch):
    backend, (_, table, tensors) = use_backend("cpu", monkeypatch), problem(9, 2, 2, 3)
    table[4, 5] = 9
    with pytest.raises((ValueError, IndexError), match="table"):
        ours(table, tensors, *backend)


def test_registration_and_the_adjoint():
    _, table, (x, weight, bias, _) = problem(20, 2, 3, 3)
    x, weight, bias = (tensor.double().requires_grad_() for tensor in (x, weight.flatten(1, 3), bias))
    checks = "test_schema", "test_faketensor", "test_autograd_registration"
    torch.library.opcheck(_convolve, (x, table, weight, bias, False, "auto"), test_utils=checks)
    adjoint = torch.randn(20, 3).double().requires_grad_(), weight
    assert torch.autograd.gradcheck(lambda y, w: _convolve(y, table, w, None, True, "auto"), adjoint, fast_mode=True)


@pytest.mark.parametrize(
    "change", [{"x": torch.ones(9, 3)}, {"table": torch.ones(9, 125).int()}, {"bias": torch.ones(5)}]
)
def test_shapes_that_do_not_fit_are_named(change):
    _, table, (x, weight, bias, _) = problem(9, 2, 2, 3)
    with pytest.raises(ValueError, match="must have shape"):
        sparse_conv(**{"x": x, "table": table, "weight": weight, "bias": bias} | change)
