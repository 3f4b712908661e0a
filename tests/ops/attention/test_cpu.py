"""What is particular to the compiled kernel: threads, long lists, and never trusting its arguments."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stratformer.ops import AttentionPattern, RelativePosition, native, sparse_attention
from tests.ops.attention.cases import Case
from tests.ops.attention.oracle import TABLES, run_backend
from tests.ops.conformance import assert_conforms, use_backend
from tests.ops.threads import threads


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    use_backend("cpu", monkeypatch)


def results(case, backend="cpu", dtype=torch.float32):
    return run_backend(case.build(dtype), backend, torch.device("cpu"))


def expectation(case):
    return results(case, "reference", torch.float64), results(case, "reference")


per_pair = st.sampled_from([None, "shared", "per head"])
cases = st.builds(
    Case,
    sizes=st.lists(st.tuples(st.integers(0, 40), st.integers(0, 70)), min_size=1, max_size=5).map(tuple),
    kind=st.sampled_from(["groups", "offsets"]),
    heads=st.integers(1, 4),
    width=st.integers(1, 40),
    value_width=st.integers(1, 40),
    tables=st.lists(st.sampled_from(TABLES), unique=True).map(tuple),
    bins=st.integers(1, 20),
    mask=per_pair,
    bias=per_pair,
    causal=st.booleans(),
    ranks=st.booleans(),
    dropout=st.sampled_from([0.0, 0.4]),
)


@given(cases, st.data())
def test_any_call_matches_the_reference(case, data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STRATFORMER_CPU_ISA", data.draw(st.sampled_from(native.supported_isas())))
        with threads(data.draw(st.integers(1, 4))):
            ours = results(case)
    assert_conforms(ours, *expectation(case))


@pytest.mark.parametrize(
    "case",
    [
        Case(((20, 35),) * 120, heads=3, tables=TABLES, bias="shared"),
        Case(((3, 9000), (130, 4100)), heads=2, width=4, mask="shared", causal=True, dropout=0.1),
        Case(((1, 40_000),), "offsets", heads=1, magnitude=30.0),
        Case(((128, 1600), *((128, 200),) * 15), heads=1, width=4, value_width=4, tables=TABLES),
        Case(((60, 70),) * 130, "offsets", heads=1, width=4, value_width=4, tables=TABLES),
        Case(((30, 4200), (150, 60), (520, 300)), heads=1, width=18),
    ],
    ids=["shared keys", "cut key lists", "one query", "more parts than threads", "likewise, no key shared", "dense"],
)
def test_every_thread_count_is_right_and_repeats_bit_for_bit(case):
    expected, call = expectation(case), case.build(torch.float32)
    for count in (1, 2, 3, 6):
        with threads(count):
            first, second = (run_backend(call, "cpu", torch.device("cpu")) for _ in range(2))
        assert_conforms(first, *expected)
        assert all(torch.equal(first[name], second[name]) for name in first)


def test_the_call_that_crashes_the_original():
    torch.manual_seed(0)
    pattern = AttentionPattern.from_pairs(torch.randint(100, (8000,)), torch.randint(35_000, (8000,)), 100, 35_000)
    inputs = [torch.randn(rows, 6, 16, requires_grad=True) for rows in (100, 35_000, 35_000)]
    outs = [sparse_attention(*inputs, pattern, backend=backend) for backend in ("cpu", "reference")]
    ours, expected = ((out, *torch.autograd.grad(out.square().sum(), inputs)) for out in outs)
    torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize(("heads", "width", "value_width"), [(0, 4, 4), (2, 0, 4), (2, 4, 0)])
def test_axes_of_size_zero(heads, width, value_width):
    pattern = AttentionPattern.from_offsets(torch.tensor([0, 3]), torch.tensor([0, 3]))
    inputs = [torch.randn(3, heads, size, requires_grad=True) for size in (width, width, value_width)]
    position = RelativePosition(torch.rand(3, 3), torch.rand(3, 3), 1.0, 0.5, torch.randn(4, heads, width, 3))
    both = (
        sparse_attention(*inputs, pattern, position, return_lse=True, backend=name) for name in ("cpu", "reference")
    )
    ours, expected = ((out, lse, *torch.autograd.grad(out.sum() + lse.sum(), inputs)) for out, lse in both)
    torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize(
    "damage",
    [
        {"key_index": torch.tensor([0, 1 << 40])},
        {"query_index": torch.tensor([-1, 0])},
        {"key_index": torch.tensor([], dtype=torch.int64)},
        {"key_offsets": torch.tensor([0, 1 << 40])},
        {"key_offsets": torch.tensor([0, -2])},
        {"key_offsets": torch.tensor([], dtype=torch.int64)},
        {"key_offsets": torch.tensor([0, 3]), "key_index": torch.tensor([0, 1, 1])},
        {"query_rank": torch.tensor([0]), "key_rank": torch.tensor([0])},
    ],
)
def test_a_pattern_damaged_after_its_checks_raises(damage):
    pattern = replace(AttentionPattern.from_offsets(torch.tensor([0, 2]), torch.tensor([0, 2])), **damage)
    x = torch.ones(2, 1, 4)
    with pytest.raises(ValueError, match=r"pattern|rank"):
        sparse_attention(x, x, x, pattern, mask=torch.ones(4), causal=True, backend="cpu")


@pytest.mark.parametrize("garbage", [torch.nan, torch.inf, 3e38])
@pytest.mark.parametrize("name", "qkv")
def test_hidden_rows_may_hold_anything_where_matrix_products_would_run(name, garbage):
    call = Case(((32, 40),), "offsets").build(torch.float32)
    call.mask = ((torch.arange(32) > 0)[:, None] & (torch.arange(40) > 0)).flatten()
    clean = run_backend(call, "cpu", torch.device("cpu"))
    call.leaves[name][0] = garbage
    torch.testing.assert_close(run_backend(call, "cpu", torch.device("cpu")), clean)


def test_more_bins_than_the_offsets_reach_are_refused():
    x, xyz = torch.ones(1, 1, 1), torch.zeros(1, 3)
    pattern = AttentionPattern.from_offsets(torch.tensor([0, 1]), torch.tensor([0, 1]))
    position = RelativePosition(xyz, xyz, 1.0, 0.5, torch.zeros(2**20 + 1, 1, 1, 3))
    with pytest.raises(ValueError, match=r"at most 2\^20 bins"):
        sparse_attention(x, x, x, pattern, position, backend="cpu")
