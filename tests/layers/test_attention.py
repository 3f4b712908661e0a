import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from stratformer.errors import InputError
from stratformer.layers import Attention, dense

DIM, HEADS, BATCH = 12, 3, 3


def make(**options):
    torch.manual_seed(0)
    return Attention(dim=DIM, heads=HEADS, dim_head=8, **options)


def direct(layer, x, context, visible=None, bias=None):
    """A plain softmax over [B, H, Nq, Nk]."""
    q, k, v = (
        part.unflatten(-1, (HEADS, 8)).transpose(1, 2)
        for part in (x @ layer.to_q.weight.T, *(context @ layer.to_kv.weight.T).chunk(2, dim=-1))
    )
    logits = q @ k.mT / 8**0.5 + (0 if bias is None else bias)
    seen = logits > -torch.inf if visible is None else (logits > -torch.inf) & visible
    if layer.causal:
        seen = seen.tril(context.shape[1] - x.shape[1])
    weights = logits.masked_fill(~seen, -1e30).softmax(-1) * seen
    return (weights @ v).transpose(1, 2).flatten(2) @ layer.to_out.weight.T


def assert_same_with_gradients(found, expected, inputs):
    assert_close(found, expected)
    direction = torch.randn_like(found)
    gradients = (torch.autograd.grad(out, inputs, direction, materialize_grads=True) for out in (found, expected))
    assert_close(*gradients, atol=1e-5, rtol=1e-4)


@pytest.fixture(params=["small sets", "large sets", "named backend"])
def backend(request, monkeypatch):
    """Between them these take every route."""
    if request.param == "large sets":
        monkeypatch.setattr(dense, "_LARGE_SET", 0)
    return "reference" if request.param == "named backend" else "auto"


def test_weights_have_the_original_names_and_shapes():
    shapes = {name: tuple(weight.shape) for name, weight in Attention(dim=32).state_dict().items()}
    assert shapes == {"to_q.weight": (512, 32), "to_kv.weight": (1024, 32), "to_out.weight": (32, 512)}


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(9, 9), (5, 11), (11, 5), (1, 1), (4, 0), (0, 4)])
def test_padded_matches_a_plain_softmax(backend, causal, masked, queries, keys):
    layer = make(causal=causal, backend=backend)
    x, context = (torch.randn(BATCH, length, DIM, requires_grad=True) for length in (queries, keys))
    mask = torch.rand(BATCH, keys) < torch.tensor([[0.6], [0.0], [1.0]]) if masked else None
    expected = direct(layer, x, context, mask[:, None, None] if masked else None)
    assert_same_with_gradients(layer(x, context, mask), expected, [x, context, *layer.parameters()])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("bucket", [3, 512])
@pytest.mark.parametrize(
    ("mask_axes", "bias_axes"),
    [("BK", "BHQK"), ("B1QK", "QK"), ("HQK", None), (None, "HQK"), ("K", "B11K"), ("B1Q1", "1HQ1")],
)
@pytest.mark.parametrize(("queries", "keys"), [(7, 10), (10, 5)])
def test_masks_and_biases_broadcast(causal, bucket, mask_axes, bias_axes, queries, keys):
    layer = make(causal=causal)
    sizes = {"B": BATCH, "H": HEADS, "Q": queries, "K": keys, "1": 1}
    x, context = (torch.randn(BATCH, length, DIM, requires_grad=True) for length in (queries, keys))
    mask = mask_axes and torch.rand([sizes[axis] for axis in mask_axes]) < 0.5
    bias = bias_axes and torch.randn([sizes[axis] for axis in bias_axes], requires_grad=True)
    found = layer(x, context, mask, bias, q_bucket_size=bucket)
    expected = direct(layer, x, context, mask[:, None, None] if mask_axes == "BK" else mask, bias)
    assert_same_with_gradients(found, expected, [x, context, *layer.parameters(), *([bias] if bias_axes else [])])


def test_a_bias_of_minus_infinity_hides_keys():
    layer, x = make(q_bucket_size=2), torch.randn(1, 6, DIM, requires_grad=True)
    bias = torch.zeros(6, 6).masked_fill(torch.ones(6, 6).triu().bool(), -torch.inf)
    assert_same_with_gradients(layer(x, attn_bias=bias), direct(layer, x, x, bias=bias), [x])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("terms", ["", "mask", "bias", "mask bias"])
@pytest.mark.parametrize("key_counts", [[5, 0, 1, 9], [7, 3, 0, 4]])
def test_packed_sets_are_separate_calls(backend, causal, terms, key_counts):
    layer, query_counts = make(causal=causal, backend=backend), [5, 0, 1, 9]
    x, context = (torch.randn(sum(counts), DIM, requires_grad=True) for counts in (query_counts, key_counts))
    mask = torch.rand(len(context)) < (0.6 if "mask" in terms else 1)
    biases = [torch.randn(*shape, HEADS) * ("bias" in terms) for shape in zip(query_counts, key_counts, strict=True)]
    found = layer(
        x,
        context,
        mask if "mask" in terms else None,
        torch.cat([bias.flatten(0, 1) for bias in biases]) if "bias" in terms else None,
        offsets=torch.tensor([0, *query_counts]).cumsum(0).int(),
        context_offsets=torch.tensor([0, *key_counts]).cumsum(0),
    )
    sets = zip(x.split(query_counts), context.split(key_counts), mask.split(key_counts), biases, strict=True)
    expected = [direct(layer, q[None], k[None], seen, bias.permute(2, 0, 1))[0] for q, k, seen, bias in sets]
    assert_same_with_gradients(found, torch.cat(expected), [x, context, *layer.parameters()])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64, torch.float16, torch.float32])
@pytest.mark.parametrize("shape", [(BATCH, 6), (BATCH, 1, 6, 6)])
def test_a_nonzero_mask_entry_means_attend(dtype, shape):
    layer, x = make(), torch.randn(BATCH, 6, DIM)
    mask = torch.randint(0, 3, shape)
    assert torch.equal(layer(x, mask=mask.to(dtype)), layer(x, mask=mask > 0))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_has_no_sentinel_to_overflow(backend, dtype):
    layer, x = make(backend=backend).to(dtype), torch.randn(2, 6, DIM, dtype=dtype, requires_grad=True)
    out = layer(x, mask=torch.tensor([[1, 1, 0, 1, 0, 0], [0] * 6]))
    out.sum().backward()
    assert out[0].abs().sum() > 0 and out[1].eq(0).all()
    assert out.isfinite().all() and x.grad.isfinite().all()


def test_masked_rows_may_hold_anything(backend):
    layer, x, context = make(backend=backend), torch.randn(2, 4, DIM), torch.randn(2, 6, DIM)
    mask = torch.rand(2, 6) < 0.5
    found = layer(x, context.masked_fill(~mask[..., None], torch.nan), mask)
    assert_same_with_gradients(found, layer(x, context, mask), list(layer.parameters()))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("biased", [False, True])
def test_activation_checkpointing_with_a_bool_mask(backend, reentrant, dropout, biased):
    layer = make(memory_efficient=True, q_bucket_size=4, k_bucket_size=8, dropout=dropout, backend=backend)
    x, context, mask = torch.randn(2, 9, DIM), torch.randn(2, 20, DIM), torch.rand(2, 20) < 0.7
    bias = torch.randn(9, 20) if biased else None

    def gradient(call):
        torch.manual_seed(1)
        leaf = x.clone().requires_grad_()
        call(leaf, context, mask, bias).square().sum().backward()
        return leaf.grad

    assert_close(gradient(lambda *inputs: checkpoint(layer, *inputs, use_reentrant=reentrant)), gradient(layer))


def test_dropout_follows_the_softmax_and_only_in_training():
    layer = make(dropout=0.25)
    x, context = torch.randn(1, 1, DIM).expand(1, 4000, DIM), torch.randn(1, 1, DIM)
    dropped = layer(x, context)  # with one key, renormalised weights could only be 0 or 1, and the mean too small
    kept = layer.eval()(x, context)
    assert_close(kept, direct(layer, x, context))
    assert dropped.std(dim=1).min() > 0
    assert ((dropped - kept).mean(dim=1).abs() < 5 * dropped.std(dim=1) / 4000**0.5).all()


class LargestTensor(TorchDispatchMode):
    """Records the largest storage that any op returns."""

    bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        sizes = [leaf.untyped_storage().nbytes() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.bytes = max([self.bytes, *sizes])
        return result


@pytest.mark.parametrize("case", ["", "mask", "causal", "mask causal", "dropout", "bias"])
def test_memory_is_linear_in_length(case):
    layer = make(causal="causal" in case, dropout=0.1 * ("dropout" in case), q_bucket_size=64)

    def largest_and_saved(length):
        x, saved = torch.randn(1, length, DIM, requires_grad=True), []
        mask = torch.arange(length)[None] % 4 > 0 if "mask" in case else None
        bias = torch.randn(length, requires_grad=True) if "bias" in case else None
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda kept: saved.append(kept) or kept, lambda kept: kept)
        with LargestTensor() as largest, hooks:
            layer(x, mask=mask, attn_bias=bias).sum().backward()
        storages = {kept.untyped_storage().data_ptr(): kept.untyped_storage().nbytes() for kept in saved}
        return torch.tensor([largest.bytes, sum(storages.values())])

    assert (largest_and_saved(512) <= 2.1 * largest_and_saved(256)).all()


def test_masked_keys_never_reach_torchs_kernel(monkeypatch):
    key_counts, sdpa = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        dense.F, "scaled_dot_product_attention", lambda q, k, *rest: key_counts.append(k.shape[2]) or sdpa(q, k, *rest)
    )
    x, mask = torch.randn(2, 300, DIM), torch.arange(300) < torch.tensor([[100], [250]])
    make()(x, mask=mask)
    assert key_counts == [100, 250]
    monkeypatch.setenv("STRATFORMER_BACKEND", "reference")
    make()(x[:, :5])
    assert key_counts == [100, 250]


ROWS, OFFSETS = torch.zeros(5, DIM), torch.tensor([0, 2, 5])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": ROWS}, "without offsets"),
        ({"x": ROWS[None], "offsets": OFFSETS}, "with offsets"),
        ({"x": ROWS[None], "context": torch.zeros(2, 5, DIM)}, "context has 2"),
        ({"x": ROWS[None], "mask": torch.ones(1, 4)}, "does not broadcast"),
        ({"x": ROWS[None], "attn_bias": torch.ones(2, 5, 5)}, "does not broadcast"),
        ({"x": ROWS[None], "q_bucket_size": 0}, "q_bucket_size"),
        ({"x": ROWS, "offsets": torch.tensor([0, 2, 6])}, "number of rows, 5"),
        ({"x": ROWS, "offsets": torch.tensor([0, 7, 5])}, "must rise"),
        ({"x": ROWS, "offsets": OFFSETS.float()}, "int32 or int64"),
        ({"x": ROWS, "offsets": OFFSETS, "context": ROWS}, "context_offsets"),
        ({"x": ROWS, "offsets": OFFSETS, "context": ROWS, "context_offsets": OFFSETS[::2]}, "2 sets"),
        ({"x": ROWS, "offsets": OFFSETS, "mask": torch.ones(4)}, "one entry per key"),
        ({"x": ROWS, "offsets": OFFSETS, "attn_bias": torch.ones(12)}, "13, but has 12"),
    ],
)
def test_bad_calls_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        make()(**arguments)
