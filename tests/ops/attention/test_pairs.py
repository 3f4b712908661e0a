import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stratformer.ops import pair_aggregate, pair_scores, pair_softmax, sparse_attention
from stratformer.ops.attention import pair_ops
from stratformer.ops.attention.pairs import _groups
from tests.ops.attention.cases import Case
from tests.ops.conformance import use_backend
from tests.ops.threads import threads

IMPLEMENTATIONS = ["reference", "cpu-portable", "cpu-avx2", "cpu-avx512"]
SMALL = Case(((2, 3), (1, 0), (1, 2)), "pairs", width=3, value_width=2)


def inputs(case, dtype=torch.float32):
    call = case.build(dtype)
    return call.pattern, *(call.leaves[name].requires_grad_() for name in "qkv")


def composed(pattern, q, k, v, backend, hidden=None):
    scores = pair_scores(q, k, pattern, scale=q.shape[2] ** -0.5, backend=backend)
    scores = scores if hidden is None else scores.masked_fill(hidden, -torch.inf)
    return pair_aggregate(pair_softmax(scores, pattern, backend=backend), v, pattern, backend=backend)


def assert_composes(case, backend):
    pattern, *qkv = inputs(case)
    hidden = torch.rand(pattern.num_pairs, case.heads, generator=torch.Generator().manual_seed(0)) < 0.4
    outs = composed(pattern, *qkv, backend, hidden), sparse_attention(*qkv, pattern, mask=~hidden, backend="reference")
    ours, expected = ((out, *torch.autograd.grad(out.square().sum(), qkv)) for out in outs)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@given(
    case=st.builds(
        Case,
        sizes=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 40)), max_size=3).map(lambda s: ((1, 1), *s)),
        kind=st.sampled_from(["groups", "offsets", "pairs"]),
        heads=st.sampled_from([1, 3, 17]),
        width=st.integers(1, 33),
        value_width=st.integers(1, 33),
    )
)
def test_the_steps_compose_to_attention(implementation, case):
    with pytest.MonkeyPatch.context() as patch:
        assert_composes(case, use_backend(implementation, patch).name)


def test_long_lists_on_several_threads(monkeypatch):
    with threads(3):
        assert_composes(Case(((130, 300), (2, 5000)), width=4), use_backend("cpu", monkeypatch).name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_scores_are_plain_products_in_the_callers_order(dtype):
    pattern, q, k, _ = inputs(SMALL, dtype)
    query, key = pattern.pairs()
    torch.testing.assert_close(pair_scores(q, k, pattern), (q[query].float() * k[key]).sum(-1).to(dtype))


def test_first_and_second_gradients():
    pattern, *qkv = inputs(SMALL, torch.float64)
    assert torch.autograd.gradcheck(lambda *x: composed(pattern, *x, "auto"), qkv, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda *x: composed(pattern, *x, "auto"), qkv, fast_mode=True)


def test_opcheck_and_compile():
    pattern, q, k, v = inputs(SMALL)
    values = torch.rand(pattern.num_pairs, 2, requires_grad=True)
    for op, operands in (
        (pair_ops.scores, (q, k)),
        (pair_ops.softmax, (values,)),
        (pair_ops.aggregate, (values, v, False)),
    ):
        assert set(torch.library.opcheck(op, (*operands, *_groups(pattern, "auto"))).values()) == {"SUCCESS"}
    compiled = torch.compile(composed, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(compiled(pattern, q, k, v, "auto"), composed(pattern, q, k, v, "auto"))


def test_bad_arguments_are_refused():
    pattern, q, k, v = inputs(SMALL)
    with pytest.raises(ValueError, match=r"scores must have shape \[8, H\]"):
        pair_softmax(torch.zeros(7, 2), pattern)
    with pytest.raises(ValueError, match=r"weights must have shape \[8, 2\]"):
        pair_aggregate(torch.zeros(8, 3), v, pattern)
    with pytest.raises(ValueError, match="rows but the pattern was built for"):
        pair_scores(q, k[1:], pattern)
    with pytest.raises(ValueError, match="not 'triton'"):
        pair_scores(q, k, pattern, backend="triton")
