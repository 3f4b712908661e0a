"""The op's registration and argument checks. test_conformance.py checks the numbers."""

from dataclasses import replace

import pytest
import torch

from stratformer.ops import AttentionPattern, RelativePosition, sparse_attention
from stratformer.ops.attention.function import _options
from stratformer.ops.attention.op import attention
from tests.ops.conformance import use_backend

PATTERN = AttentionPattern.from_offsets(torch.tensor([0, 2, 3, 4]), torch.tensor([0, 3, 3, 5]))
XYZ = torch.linspace(0, 1, 15).view(5, 3)


def leaves(dtype=torch.float32):
    torch.manual_seed(0)
    shapes = (4, 2, 3), (5, 2, 3), (5, 2, 2), (4, 2, 3, 3), (4, 2, 3, 3), (4, 2, 2, 3), (PATTERN.num_pairs, 2)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def position(*tables, **change):
    return replace(RelativePosition(XYZ[:4], XYZ, 1.0, 0.5, *tables), **change)


@pytest.mark.parametrize("keywords", [{}, {"causal": True, "dropout": 0.3, "mask": torch.arange(8) % 3 > 0}])
def test_gradcheck_on_the_reference(keywords):
    def attend(q, k, v, *rest):
        torch.manual_seed(1)
        options = {"bias": rest[3], "return_lse": True, "backend": "reference", **keywords}
        out, lse = sparse_attention(q, k, v, PATTERN, position(*rest[:3]), **options)
        return out, lse.nan_to_num(neginf=0.0)

    assert torch.autograd.gradcheck(attend, leaves(torch.float64))


@pytest.mark.parametrize(
    ("backend", "dtype", "packed"),
    [("reference", torch.float64, False), ("cpu", torch.bfloat16, False), ("cpu", torch.float32, True)],
)
def test_opcheck(backend, dtype, packed, monkeypatch):
    use_backend(backend, monkeypatch)
    q, k, v, *tables, bias = leaves(dtype)
    options = _options(q, k, v, PATTERN, position(*tables), None, bias > -1, bias, True, 0.2)
    if packed:
        x, square = k.detach(), AttentionPattern.from_offsets(PATTERN.key_offsets, PATTERN.key_offsets)
        options = _options(x, x, x, square, None, None, None, None, False, 0.0)
        q, k, v = torch.randn(5, 3, 2, 3, requires_grad=True), None, None
    options = [x.detach().requires_grad_(x.requires_grad) if isinstance(x, torch.Tensor) else x for x in options]
    assert set(torch.library.opcheck(attention, (backend, q, k, v, *options)).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.zeros(4, 6)}, r"q must have shape \[Nq, H, D\], got \[4, 6\]"),
        ({"q": torch.zeros(3, 2, 3)}, "3 rows but the pattern was built for 4 queries"),
        ({"q": torch.zeros(4, 2, 3).long()}, "dtype"),
        ({"q": torch.zeros(4, 2, 3).numpy()}, "torch.Tensor"),
        ({"q": torch.zeros(4, 2, 3).to_sparse()}, "dense"),
        ({"k": torch.zeros(5, 2, 4)}, r"k must have shape \[Nk, 2, 3\]"),
        ({"k": torch.zeros(5, 2, 3).half()}, "one dtype"),
        ({"v": torch.zeros(4, 2, 2)}, r"v must have shape \[5, 2, Dv\]"),
        ({"v": torch.zeros(5, 2, 2, device="meta")}, "v is on device meta but q is on cpu"),
        ({"pattern": PATTERN.to("meta")}, "pattern is on device meta"),
        ({"pattern": (0, 1)}, "AttentionPattern"),
        ({"mask": torch.ones(7)}, r"mask must have shape \[8\]"),
        ({"bias": torch.ones(8, 3)}, r"bias must have shape \[8, 2\]"),
        ({"bias": torch.ones(8).bool()}, "dtype"),
        ({"mask": torch.ones(8, device="meta")}, "device"),
        ({"dropout": 1.5}, "between 0 and 1"),
        ({"backend": "fast"}, "fast"),
        ({"position": position(step=0.0)}, "step above 0"),
        ({"position": position(key_xyz=XYZ[:4])}, r"key_xyz must have shape \[5, 3\]"),
        ({"position": position(torch.zeros(0, 2, 3, 3))}, "at least one bin"),
        ({"position": position(torch.zeros(4, 2, 3, 3), torch.zeros(5, 2, 3, 3))}, r"key_table .* \[4, 2, 3, 3\]"),
        ({"position": position(value_table=torch.zeros(4, 2, 3, 3))}, r"value_table .* \[L, 2, 2, 3\]"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    good = dict(zip("qkv", leaves(), strict=False), pattern=PATTERN)
    with pytest.raises((ValueError, TypeError), match=message):
        sparse_attention(**good | change)


def test_masks_of_any_dtype_mean_nonzero_attends():
    q, k, v, *_ = leaves()
    mask = torch.arange(8) % 3
    expected = sparse_attention(q, k, v, PATTERN, mask=mask != 0)
    for dtype in (torch.int64, torch.uint8, torch.float16):
        assert torch.equal(sparse_attention(q, k, v, PATTERN, mask=mask.to(dtype)), expected)


def test_autocast_accepts_mixed_inputs_and_leaves_the_bins_alone():
    q, k, v, *tables, _ = leaves()
    expected = sparse_attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), PATTERN, position(*tables))
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(sparse_attention(q, k.bfloat16(), v, PATTERN, position(*tables)), expected)


@pytest.mark.parametrize("other_tables", [0, 3])
def test_a_bias_table_adds_its_entries_to_the_logits(other_tables):
    q, k, v, *tables, _ = leaves()
    table, tables, (query, key) = torch.randn(4, 2, 3, requires_grad=True), tables[:other_tables], PATTERN.pairs()
    bins = ((XYZ[query] - XYZ[key] + 1.0) * 2).clamp(0, 3).long()
    found = sparse_attention(q, k, v, PATTERN, position(*tables, bias_table=table))
    bias = sum(table[bins[:, axis], :, axis] for axis in range(3))
    expected = sparse_attention(q, k, v, PATTERN, position(*tables), bias=bias)
    results = ((out, *torch.autograd.grad(out.square().sum(), (q, k, table, *tables))) for out in (found, expected))
    torch.testing.assert_close(*results)
