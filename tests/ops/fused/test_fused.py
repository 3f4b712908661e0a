"""The compiled layers against their plain definitions in float64."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from stratformer.ops import native
from stratformer.ops.fused.dense import fused_linear, normalise, residual_mlp
from stratformer.ops.fused.kernel_points import kernel_point_sums
from stratformer.ops.fused.pooling import neighbour_max, neighbour_sum
from tests.ops.geometry_cases import kernels, use_kernels  # noqa: F401

compiled_only = pytest.mark.skipif(not native.available(), reason="needs the compiled library")
ROWS = st.sampled_from([0, 1, 7, 96, 97, 600])
WIDTHS = st.sampled_from([1, 5, 16, 33, 48, 64, 90])


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def evaluate(function, tensors, dtype):
    leaves = [tensor.to(dtype).clone().requires_grad_() for tensor in tensors]
    out = function(*leaves)
    upstream = torch.randn(out.shape[::-1], generator=torch.Generator().manual_seed(1)).permute(*range(out.ndim)[::-1])
    return out.detach(), *torch.autograd.grad(out, leaves, upstream.to(dtype))


def assert_matches_float64(function, *tensors):
    """Values and gradients are right, and a second run repeats them bit for bit."""
    exact, first, second = (evaluate(function, tensors, dtype) for dtype in (torch.float64, *[torch.float32] * 2))
    for expected, result, repeated in zip(exact, first, second, strict=True):
        size = max([1.0, *expected.abs().flatten().topk(min(expected.numel(), 1)).values.tolist()])
        torch.testing.assert_close(result.double(), expected, rtol=0, atol=2e-5 * size)
        assert torch.equal(result, repeated)


def random_lists(targets, k, sources):
    rows = torch.randint(sources, (targets, k), dtype=torch.int32)
    return rows.masked_fill(torch.arange(k) > torch.randint(k, (targets, 1)), -1)


def linear_layer(outputs, inputs):
    return torch.randn(inputs, outputs).T / inputs**0.5, torch.randn(outputs)


@pytest.mark.usefixtures("kernels", "three_threads")
class TestValuesAndGradients:
    @given(ROWS, WIDTHS, WIDTHS)
    def test_bare_linear(self, rows, inputs, outputs):
        torch.manual_seed(0)
        assert_matches_float64(fused_linear, torch.randn(inputs, rows).T, linear_layer(outputs, inputs)[0])

    @given(ROWS, WIDTHS.filter(lambda width: width > 1), WIDTHS)
    def test_linear_with_everything(self, rows, inputs, outputs):
        torch.manual_seed(0)
        scale = (torch.rand(rows) > 0.3) / 0.7

        def layer(x, weight, bias, residual, *norm):
            return fused_linear(x, weight, bias, norm=norm, residual=residual, row_scale=scale)

        parameters = *linear_layer(outputs, inputs), torch.randn(rows, outputs), *torch.randn(2, inputs)
        assert_matches_float64(layer, torch.randn(rows, inputs) + 3, *parameters)

    @settings(max_examples=15)
    @given(ROWS, WIDTHS.filter(lambda width: width > 1), st.sampled_from([3, 20, 192, 410]), st.booleans())
    @example(203, 100, 410, True)  # deeper than one block of the product
    def test_mlp(self, rows, width, hidden, drop):
        torch.manual_seed(0)
        scale = (torch.rand(rows) > 0.3) / 0.7 if drop else None

        def layer(x, *parameters):
            return residual_mlp(x, parameters[:2], parameters[2:4], parameters[4:], scale)

        parameters = *2 * torch.randn(2, width), *linear_layer(hidden, width), *linear_layer(width, hidden)
        assert_matches_float64(layer, torch.randn(rows, width), *parameters)

    @given(ROWS | st.just(3500), WIDTHS, st.booleans(), st.booleans(), st.booleans())
    @torch.no_grad()
    def test_norms_in_inference(self, rows, width, by_row, gelu, added):
        torch.manual_seed(0)
        norm = torch.nn.LayerNorm(width) if by_row else torch.nn.BatchNorm1d(width, eps=1e-3)
        for tensor in norm.eval().state_dict().values():
            tensor.copy_(torch.rand(tensor.shape) + 0.5)
        x, residual = torch.randn(width, rows).T, torch.randn(rows, width) if added else None
        result, exact = normalise(x, norm, gelu, residual), normalise(x.double(), norm.double(), gelu, residual)
        torch.testing.assert_close(result.double(), exact, rtol=0, atol=2e-5)

    @given(ROWS, st.sampled_from([1, 30, 900]), st.sampled_from([1, 3, 16]), WIDTHS)
    def test_pooling(self, targets, sources, k, channels):
        torch.manual_seed(0)
        rows, weights, features = (
            random_lists(targets, k, sources),
            torch.rand(targets, k),
            torch.randn(sources, channels),
        )
        assert_matches_float64(lambda x: neighbour_sum(x, rows, weights), features)
        assert_matches_float64(lambda x: neighbour_max(x, rows), features)

    @settings(max_examples=15)
    @given(ROWS.filter(bool), st.sampled_from([1, 4, 6, 17]))
    def test_kernel_point_sums(self, size, channels):
        torch.manual_seed(0)
        xyz, rows, points = torch.rand(size, 3), random_lists(size, 34, size), torch.randn(15, 3) / 3

        def layer(x):
            return kernel_point_sums(x, xyz.to(x.dtype), rows, points.to(x.dtype), 0.6)

        assert_matches_float64(layer, torch.randn(size, channels))


@pytest.mark.parametrize("isa", native.ISAS)
def test_gelu_is_the_exact_one_over_its_whole_range(isa, monkeypatch):
    use_kernels(isa, monkeypatch)
    values = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e30, -50, 0, 50, 1e30])])
    identity, zeros = torch.eye(len(values) // 8), torch.zeros(len(values) // 8)
    for part in values[-8 * len(zeros) :].view(8, -1):
        out = residual_mlp(zeros[None], (zeros, zeros), (identity, part), (identity, zeros))
        torch.testing.assert_close(out[0].double(), torch.nn.functional.gelu(part.double()), rtol=3e-7, atol=6e-7)


@compiled_only
def test_large_results_are_right_and_start_on_a_cache_line():
    torch.manual_seed(0)
    x, (weight, bias) = torch.randn(9000, 32), linear_layer(32, 32)
    assert_matches_float64(fused_linear, x, weight, bias)
    assert fused_linear(x, weight).data_ptr() % 64 == 0


@pytest.mark.usefixtures("kernels")
def test_nan_spreads_to_the_lists_that_hold_it_and_no_further():
    features = torch.tensor([[torch.nan], [1.0], [2.0]])
    rows = torch.tensor([[1, 0, 2], [2, 1, -1]], dtype=torch.int32)
    for pooled, clean in ((neighbour_max(features, rows), 2), (neighbour_sum(features, rows, torch.ones(2, 3)), 3)):
        assert pooled[0].isnan() and pooled[1] == clean


@compiled_only
def test_rows_out_of_range_are_never_read():
    features = torch.ones(2, 4, requires_grad=True)
    neighbour_sum(features, torch.tensor([[0, 10**9, -7]]), torch.ones(1, 3)).sum().backward()
    assert features.grad.tolist() == [[1] * 4, [0] * 4]


@compiled_only
@pytest.mark.parametrize(
    "call",
    [
        lambda: fused_linear(torch.ones(3, 4), torch.ones(5, 6)),
        lambda: fused_linear(torch.ones(3, 4), torch.ones(5, 4), torch.ones(4)),
        lambda: fused_linear(torch.ones(3, 4), torch.ones(5, 4), residual=torch.ones(2, 5)),
        lambda: fused_linear(torch.ones(3, 4), torch.ones(5, 4), row_scale=torch.ones(2)),
        torch.no_grad()(lambda: normalise(torch.ones(3, 4), torch.nn.LayerNorm(5).eval())),
        lambda: neighbour_sum(torch.ones(3, 4), torch.zeros(2, 3, dtype=torch.int32), torch.ones(2, 2)),
        lambda: kernel_point_sums(torch.ones(3, 4), torch.ones(2, 3), torch.zeros(3, 2).int(), torch.ones(15, 3), 1.0),
    ],
)
def test_wrong_shapes_are_refused_before_a_kernel_runs(call):
    with pytest.raises(ValueError, match="must have shape"):
        call()


@compiled_only
@pytest.mark.parametrize("name", ["linear", "mlp", "norm", "neighbour_sum", "neighbour_max", "kernel_point_sums"])
def test_registration(name):
    torch.manual_seed(0)
    x, norm_weight, norm_bias, *layers = (
        tensor.clone().requires_grad_()
        for tensor in (torch.randn(9, 6), *torch.randn(2, 6), *linear_layer(8, 6), *linear_layer(6, 8))
    )
    rows = random_lists(9, 4, 9)
    op, arguments = {
        "linear": ("dense", (x, torch.randn(9, 8, requires_grad=True), None, None, None, *layers[:2], None, None)),
        "mlp": ("dense", (x, None, torch.rand(9), norm_weight, norm_bias, *layers)),
        "norm": ("normalise", (x.detach(), *torch.randn(2, 6), True, True, torch.randn(9, 6))),
        "neighbour_sum": (name, (x, rows, torch.rand(9, 4))),
        "neighbour_max": (name, (x, rows)),
        "kernel_point_sums": (name, (x, torch.rand(9, 3), rows, torch.rand(15, 3), 0.5)),
    }[name]
    assert set(torch.library.opcheck(getattr(torch.ops.stratformer, op), arguments).values()) == {"SUCCESS"}


@compiled_only
def test_a_second_derivative_is_refused_not_dropped():
    x, weight = torch.randn(2, 4, 4, requires_grad=True)
    (gradient,) = torch.autograd.grad(fused_linear(x, weight).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="dense_backward has no derivative"):
        gradient.sum().backward()
