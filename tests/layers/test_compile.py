"""The op and the sequence layers under torch.compile, with fullgraph and dynamic shapes."""

import pytest
import torch
from torch import nn

from stratformer.errors import InputError
from stratformer.layers import Attention, LSHSelfAttention
from stratformer.ops import AttentionPattern, RelativePosition, sparse_attention

DIM, HEADS = 16, 2


class Op(nn.Module):
    """The op with all that can carry a gradient."""

    def __init__(self):
        super().__init__()
        self.qkv, self.tables = nn.Linear(DIM, 3 * DIM), nn.Parameter(0.1 * torch.randn(3, 6, HEADS, 8, 3))

    def forward(self, x, xyz, pattern, mask, bias):
        q, k, v = self.qkv(x).unflatten(1, (3, HEADS, 8)).unbind(1)
        position = RelativePosition(xyz, xyz, 1.0, 1 / 3, *self.tables)
        out, lse = sparse_attention(q, k, v, pattern, position, mask=mask, bias=bias, causal=True, return_lse=True)
        return out * lse.sigmoid()[..., None]


class Transformer(nn.Module):
    """Two pre-norm blocks. The first takes a mask of keys and the second a mask of pairs."""

    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(DIM) for _ in range(2))
        self.attentions = nn.ModuleList(attention() for _ in range(2))
        self.mlps = nn.ModuleList(nn.Sequential(nn.LayerNorm(DIM), nn.Linear(DIM, DIM), nn.GELU()) for _ in range(2))

    def forward(self, x, masks):
        for norm, attend, mlp, mask in zip(self.norms, self.attentions, self.mlps, masks, strict=True):
            x = x + attend(norm(x), mask=mask)
            x = x + mlp(x)
        return x


def attention(**options):
    return Attention(dim=DIM, heads=HEADS, dim_head=8, **options)


def lsh(**options):
    return LSHSelfAttention(DIM, HEADS, 8, 8, chunk_len=4, n_hashes=2, mode="eval", **options)


def mask_of(*shape, dtype):
    """Random, with its first row (or entry) fully masked."""
    return (torch.rand(shape) < 0.7).index_fill(0, torch.tensor(0), False).to(dtype)


def offsets_of(sets, rows):
    """The first set has one row, which `mask_of` hides."""
    return torch.cat([torch.tensor([0, 1]), torch.randint(1, rows, (sets - 2,)).sort().values, torch.tensor([rows])])


def op_inputs(sets, length):
    offsets = offsets_of(sets, length)
    pattern = AttentionPattern.from_offsets(offsets, offsets)
    mask, bias = mask_of(pattern.num_pairs, dtype=torch.int64), torch.randn(pattern.num_pairs, HEADS)
    return {"x": torch.randn(length, DIM), "xyz": torch.rand(length, 3), "pattern": pattern, "mask": mask, "bias": bias}


def padded(sets, length):
    return {"x": torch.randn(sets, length, DIM), "mask": mask_of(sets, length, dtype=torch.int64)}


def crossed(sets, length):
    return {
        **padded(sets, length + 3),
        "x": torch.randn(sets, length, DIM),
        "context": torch.randn(sets, length + 3, DIM),
    }


def twice_masked(sets, length):
    masks = mask_of(sets, length, dtype=torch.int64), mask_of(sets, 1, length, length, dtype=torch.float32)
    return {"x": torch.randn(sets, length, DIM), "masks": masks}


def biased(sets, length):
    return {**padded(sets, length), "attn_bias": torch.randn(HEADS, length, length)}


def packed(sets, length):
    return {
        "x": torch.randn(length, DIM),
        "mask": mask_of(length, dtype=torch.bool),
        "offsets": offsets_of(sets, length),
    }


def packed_biased(sets, length):
    inputs = packed(sets, length)
    return {**inputs, "attn_bias": torch.randn(int(inputs["offsets"].diff().square().sum()))}


CASES = {
    "op": (Op, op_inputs),
    "cross-attention": (attention, crossed),
    "causal attention with a bias": (lambda: attention(causal=True, q_bucket_size=8), biased),
    "packed causal attention": (lambda: attention(causal=True), packed),
    "packed attention with a bias": (attention, packed_biased),
    "lsh": (lsh, padded),
    "packed causal lsh": (lambda: lsh(causal=True), packed),
    "transformer": (Transformer, twice_masked),
}


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def output_and_gradients(module, inputs, bf16=False):
    inputs = {
        name: value.clone().requires_grad_() if name in ("x", "context", "bias", "attn_bias") else value
        for name, value in inputs.items()
    }
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        out = module(**inputs)
    leaves = [value for value in inputs.values() if getattr(value, "requires_grad", False)]
    direction = torch.arange(out.numel()).sin().view(out.shape).to(out.dtype)
    return [out, *torch.autograd.grad(out, [*leaves, *module.parameters()], direction)]


def assert_agree(module, compiled, inputs, bf16):
    """In bf16 the compiled error may be twice the eager one, plus one rounding, both measured against float32."""
    exact, eager = output_and_gradients(module, inputs), output_and_gradients(module, inputs, bf16)
    for found, expected, truth in zip(output_and_gradients(compiled, inputs, bf16), eager, exact, strict=True):
        assert found.dtype == expected.dtype and found.isfinite().all()
        rounding = (2**-8 if bf16 else 1e-5) * truth.abs().max()
        assert (found - truth).abs().max() <= 2 * (expected - truth).abs().max() + rounding


@pytest.mark.parametrize("case", CASES)
@torch._dynamo.config.patch(specialize_float=True)  # spares a second trace, which would find just that
def test_twenty_shapes_agree_with_eager_without_recompiling(case):
    build, make_inputs = CASES[case]
    module = build()
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)
    for step in range(20):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert_agree(module, compiled, make_inputs(5 + step % 4, 21 + 3 * step), bf16=False)


@pytest.mark.parametrize("case", ["op", "packed causal lsh"])
def test_bf16_agrees_with_eager(case):
    build, make_inputs = CASES[case]
    module = build()
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_agree(module, compiled, make_inputs(5, 21), bf16=True)


@pytest.mark.slow
@pytest.mark.parametrize(("case", "bf16"), [("transformer", True), ("lsh", False)])
def test_generated_code_agrees_with_eager(case, bf16):
    build, make_inputs = CASES[case]
    module = build()
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    for shape in [(5, 21), (3, 34)]:
        assert_agree(module, compiled, make_inputs(*shape), bf16)


def test_random_draws_trace():
    module = nn.Sequential(attention(dropout=0.3), LSHSelfAttention(DIM, chunk_len=4, attention_dropout=0.3))
    compiled, x = torch.compile(module, backend="aot_eager", fullgraph=True), torch.randn(2, 19, DIM)

    def seeded(call, seed):
        torch.manual_seed(seed)
        return call(x)

    torch.testing.assert_close(seeded(compiled, 1), seeded(module, 1))
    assert not torch.allclose(seeded(compiled, 1), seeded(compiled, 2))


def test_compiled_layers_still_check_offsets():
    compiled = torch.compile(attention(), backend="aot_eager", fullgraph=True)
    with torch.no_grad(), pytest.raises(InputError, match="must rise from 0"):
        compiled(torch.randn(5, DIM), offsets=torch.tensor([0, 2, 500]))
