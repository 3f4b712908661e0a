"""One suite for every backend and instruction set. It needs only torch, NumPy, Triton and pytest.

With a GPU, all backends but `cpu` run on it. Without one, Triton runs in its interpreter.
"""

import contextlib
import functools

import pytest
import torch

from stratformer.ops import AttentionPattern, RelativePosition, sparse_attention
from stratformer.ops.attention.function import packed_attention
from tests.ops.attention.cases import CASES
from tests.ops.attention.oracle import run_backend, run_oracle
from tests.ops.conformance import (
    GPU,
    IMPLEMENTATIONS,
    assert_conforms,
    deterministic_algorithms,
    use_backend,
    use_gpu_tiles,
)

HALF_PRECISION_CASES = ["windows with tables", "sets with every keyword", "long key lists", "head of 64"]


@pytest.fixture(params=IMPLEMENTATIONS)
def backend(request, monkeypatch):
    return use_backend(request.param, monkeypatch)


@functools.cache
def expectation(name, dtype, device):
    call = CASES[name].build(dtype)
    return call, run_oracle(call, torch.float64, device), run_oracle(call, dtype, device)


def check(name, dtype, backend, **options):
    call, exact, plain = expectation(name, dtype, backend.device)
    results = run_backend(call, *backend, **options)
    assert results["out"].dtype == dtype
    assert results["lse"].dtype == torch.promote_types(dtype, torch.float32)
    assert_conforms(results, exact, plain)
    return results


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(backend, name, monkeypatch):
    if not CASES[name].large:
        use_gpu_tiles(backend, monkeypatch)
    check(name, torch.float32, backend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("name", HALF_PRECISION_CASES)
def test_half_precision(backend, name, dtype):
    check(name, dtype, backend)


@pytest.mark.parametrize("implementation", ["reference", "scatter"])
@pytest.mark.parametrize("name", ["windows with every keyword", "long key lists"])
def test_float64_in_many_chunks(implementation, name, monkeypatch):
    monkeypatch.setattr("stratformer.ops.attention.backends.reference.CHUNK_ELEMENTS", 2000)
    check(name, torch.float64, use_backend(implementation, monkeypatch))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda x: torch.stack([x, x], -1)[..., 0],
        lambda x: torch.cat([x[..., :1], x], -1)[..., 1:],
    ],
    ids=["heads first", "spaced channels", "unaligned rows"],
)
def test_strided_tensors(backend, view):
    check("shared mask and bias", torch.float32, backend, view=view)


@pytest.mark.parametrize("name", ["windows with every keyword", "long causal key list"])
def test_deterministic_mode_repeats_bit_for_bit(backend, name):
    with deterministic_algorithms():
        first, second = (check(name, torch.float32, backend) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.filterwarnings("ignore:invalid value encountered")  # from the interpreter
@pytest.mark.parametrize("deterministic", [False, True])
def test_an_overflow_reaches_the_gradients(backend, deterministic):
    """Loss scaling depends on it."""
    call = CASES["query table"].build(torch.float32)
    call.grad_out[call.pairs[0][0]] = torch.inf
    with deterministic_algorithms() if deterministic else contextlib.nullcontext():
        results = run_backend(call, *backend)
    assert not any(results[f"grad_{name}"].isfinite().all() for name in call.leaves)


def test_dropout_keeps_the_right_share_and_follows_the_seed(backend):
    pattern = AttentionPattern.from_offsets(torch.tensor([0, 64]), torch.tensor([0, 64])).to(backend.device)
    q, v = (
        torch.zeros(64, 2, 16, device=backend.device),
        torch.eye(64, device=backend.device)[:, None].expand(-1, 2, -1),
    )

    def weights(seed):
        torch.manual_seed(seed)
        return sparse_attention(q, q, v, pattern, dropout=0.25, backend=backend.name) * 64

    first = weights(1)
    torch.testing.assert_close(first.unique().cpu(), torch.tensor([0, 1 / 0.75]))
    assert abs((first == 0).float().mean() - 0.25) < 0.02  # four standard deviations
    assert not torch.equal(first[:, 0], first[:, 1])
    assert not torch.equal(first, weights(2))


def test_packed_inputs_get_one_gradient(backend):
    offsets = torch.tensor([0, 5, 12], device=backend.device)
    pattern = AttentionPattern.from_offsets(offsets, offsets)
    qkv = torch.randn(12, 3, 2, 16, generator=torch.Generator().manual_seed(0)).to(backend.device).requires_grad_()
    packed = packed_attention(qkv, pattern, backend=backend.name)
    apart = sparse_attention(*qkv.unbind(1), pattern, backend="reference")
    torch.testing.assert_close(packed, apart)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), qkv) for out in (packed, apart)))


@pytest.mark.parametrize("implementation", ["scatter", "triton"])
def test_torch_compile_does_not_look_inside(implementation, monkeypatch):
    name, device = use_backend(implementation, monkeypatch)
    offsets = torch.tensor([0, 5], device=device)
    pattern = AttentionPattern.from_offsets(offsets, offsets)
    q = torch.randn(5, 1, 16, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()

    def total():
        return sparse_attention(q, q, q, pattern, backend=name).square().sum()

    compiled = torch.compile(total, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(torch.autograd.grad(compiled(), q), torch.autograd.grad(total(), q))


def test_coordinates_that_are_not_finite_fall_into_the_outer_bins(backend):
    query_xyz = torch.tensor([[torch.nan, torch.inf, -torch.inf], [1e30, -1e30, 0.25]], device=backend.device)
    table = torch.arange(12.0, device=backend.device).reshape(4, 1, 1, 3)
    position = RelativePosition(query_xyz, torch.zeros_like(query_xyz[:1]), 0.0, 0.125, value_table=table)
    pattern = AttentionPattern.from_offsets(torch.tensor([0, 2]), torch.tensor([0, 1])).to(backend.device)
    q = torch.zeros(2, 1, 1, device=backend.device)
    out = sparse_attention(q, q[:1], q[:1], pattern, position, backend=backend.name)
    assert out.flatten().tolist() == [0 + 10 + 2, 9 + 1 + 8]


@pytest.mark.skipif(GPU is None, reason="needs a GPU")
def test_triton_uses_the_current_stream_and_never_waits(monkeypatch):
    use_backend("triton", monkeypatch)
    offsets = torch.tensor([0, 40, 900], device=GPU)
    pattern = AttentionPattern.from_offsets(offsets, offsets)
    xyz, table = torch.rand(900, 3, device=GPU), torch.randn(16, 2, 16, 3, device=GPU, requires_grad=True)
    qkv = torch.randn(900, 3, 2, 16, device=GPU, requires_grad=True)

    def step():
        out = packed_attention(qkv, pattern, RelativePosition(xyz, xyz, 1.0, 0.125, table), backend="triton")
        return out.detach(), *torch.autograd.grad(out.square().sum(), (qkv, table))

    expected, graph = step(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # Capturing fails on any wait, and misses what is launched on another stream.
        results = step()
    for result in results:
        result.fill_(torch.nan)
    graph.replay()
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-3)
