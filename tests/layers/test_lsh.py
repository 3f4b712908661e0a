import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from stratformer.data import LengthBucketSampler
from stratformer.errors import InputError
from stratformer.layers import LSHSelfAttention
from stratformer.layers.lsh_chunks import automatic_factors, lsh_chunks

DIM = 10


def make(**options):
    torch.manual_seed(0)
    return LSHSelfAttention(DIM, **{"d_qk": 8, "d_v": 6, "chunk_len": 4, **options}).eval()


def direct_factors(length, chunk_len):
    count = 2 * max(1, length // chunk_len)
    first = 2 ** math.ceil(math.log2(math.sqrt(count)))
    return [count] if count <= 128 else [first, 2 * (count // (2 * first))]


def direct_head(layer, q, v, real, rotations):
    """One example and head, step by step as trax does it, large negative logits included."""
    length, rounds = len(q), layer.n_hashes
    k = q / (q.square().mean(-1, keepdim=True) + 1e-6).sqrt() / layer.d_qk**0.5
    buckets, count = torch.zeros(rounds, length, dtype=torch.long), 1
    for rotation, factor in zip(rotations, layer.factors or direct_factors(length, layer.chunk_len), strict=False):
        products = q @ rotation[..., : factor // 2].double()
        buckets += count * torch.cat([products, -products], dim=-1).argmax(-1)
        count *= factor
    buckets[:, ~real] = count
    slots = [(r, i) for r in range(rounds) for i in sorted(range(length), key=buckets[r].tolist().__getitem__)]
    chunks = torch.tensor(slots).split(layer.chunk_len)

    out, lse = q.new_zeros(rounds, length, layer.d_v), q.new_zeros(rounds, length, 1)
    for place, chunk in enumerate(chunks):
        window = range(place - layer.n_chunks_before, place + layer.n_chunks_after + 1)
        (r, i), j = chunk.T, torch.cat([chunks[other % len(chunks)][:, 1] for other in window])
        logits = q[i] @ k[j].T - 1e9 * (layer.causal & (j > i[:, None])) - 1e5 * (j == i[:, None]) - 1e9 * ~real[j]
        out[r, i], lse[r, i] = logits.softmax(-1) @ v[j], logits.logsumexp(-1, keepdim=True)
    return (lse.softmax(0) * out).sum(0)


def direct(layer, x, real):
    q = (x.double() @ layer.to_qk.weight.double().T).unflatten(-1, (layer.n_heads, -1))
    v = (x.double() @ layer.to_v.weight.double().T).unflatten(-1, (layer.n_heads, -1))
    heads = [direct_head(layer, q[:, h], v[:, h], real, layer.rotations[:, h]) for h in range(layer.n_heads)]
    return (torch.cat(heads, dim=1) @ layer.to_out.weight.double().T * real[:, None]).to(x.dtype)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("length", "options"),
    [
        (16, {}),
        (16, {"n_hashes": 3, "n_buckets": 4}),
        (23, {"n_hashes": 2, "n_buckets": [2, 4], "n_chunks_before": 2, "n_chunks_after": 1}),
        (6, {"n_chunks_after": 1, "n_heads": 3}),
        (3, {"n_hashes": 2, "chunk_len": 128}),
        (1, {"n_chunks_before": 0}),
        (131, {"chunk_len": 2, "n_heads": 1}),  # 130 buckets become 16 x 8
    ],
)
def test_matches_a_direct_implementation(causal, masked, length, options):
    layer = make(causal=causal, masked=masked, **options)
    x = torch.randn(2, length, DIM, requires_grad=True)
    real = torch.rand(2, length) < (0.7 if masked else 1)
    found = layer(x, real if masked else None)
    expected = torch.stack([direct(layer, *example) for example in zip(x, real, strict=True)])
    assert_close(found, expected)
    direction, inputs = torch.randn_like(x), [x, *layer.parameters()]
    assert_close(*(torch.autograd.grad(out, inputs, direction) for out in (found, expected)), atol=2e-5, rtol=1e-4)


def test_automatic_bucket_counts():
    lengths = [*range(700), 2048, 2050, 8192, 16_384]
    for length, factors in zip(lengths, automatic_factors(torch.tensor(lengths), 2).T.tolist(), strict=True):
        assert [factor for factor in factors if factor > 1] == direct_factors(length, 2)
    assert automatic_factors(torch.tensor([10**9]), 2).flatten().tolist() == [128, 128]


def test_any_batch_and_length_after_any_other():
    layer = LSHSelfAttention(512, n_heads=2, chunk_len=8, n_hashes=2)
    shapes = {name: value.shape for name, value in layer.state_dict().items()}
    for shape in [(4, 32, 512), (8, 16, 512), (1, 37, 512), (0, 5, 512), (2, 0, 512)]:
        x = torch.randn(shape, requires_grad=True)
        layer(x).sum().backward()
        assert x.grad.shape == shape and x.grad.isfinite().all()
    assert shapes == {name: value.shape for name, value in layer.state_dict().items()}


@pytest.mark.parametrize("causal", [False, True])
def test_packed_sets_never_see_each_other(causal):
    layer, lengths = make(n_hashes=2, causal=causal), [0, 9, 1, 0, 300, 14, 0]
    x, real = torch.randn(sum(lengths), DIM), torch.rand(sum(lengths)) < 0.8
    x[9] = torch.nan  # the set of one token
    found = layer(x, real, offsets=torch.tensor([0, *lengths]).cumsum(0))
    sets = zip(x.split(lengths), real.split(lengths), strict=True)
    assert_close(found, torch.cat([layer(rows[None], mask[None])[0] for rows, mask in sets]), equal_nan=True)
    assert found[:9].isfinite().all() and found[10:].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_padding_is_invisible_even_at_the_start(dtype):
    layer, x = make(n_hashes=2, causal=True).to(dtype), torch.randn(2, 12, DIM, dtype=dtype)
    mask = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 0, 1, 1, 0, 0], [0] * 12])
    found = layer(x.masked_fill(mask[..., None] == 0, torch.nan), mask.float())
    found.sum().backward()
    assert torch.equal(found, layer(x, mask.bool())) and found[mask == 0].eq(0).all()
    assert_close(found[0, 2], layer.to_out(layer.to_v(x[0, 2])))  # the first real token has only itself
    assert all(weight.grad.isfinite().all() for weight in layer.parameters())


def test_evaluation_repeats_and_training_draws_anew():
    layer, x = make(attention_dropout=0.2, output_dropout=0.2), torch.randn(2, 40, DIM)
    twin = LSHSelfAttention(DIM, d_qk=8, d_v=6, chunk_len=4, attention_dropout=0.2, mode="eval")
    twin.load_state_dict(layer.state_dict())
    assert torch.equal(layer(x), layer(x)) and torch.equal(layer(x), twin(x))
    undropped = make().train()
    assert not torch.equal(undropped(x), undropped(x))


def test_dropout():
    x = torch.randn(2, 4, DIM)  # one chunk, so that the rotations do not matter
    kept = make()(x)
    assert not torch.allclose(make(attention_dropout=0.5).train()(x), kept, atol=1e-3)
    dropped = make(output_dropout=0.5).train()(x)
    channels = dropped[0, 0] != 0
    assert 0 < channels.sum() < DIM
    assert_close(dropped, 2 * kept * channels)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_hashes_alike_twice(reentrant):
    layer, x = make(n_hashes=2, attention_dropout=0.2).train(), torch.randn(2, 30, DIM)

    def gradient(call):
        torch.manual_seed(1)
        leaf = x.clone().requires_grad_()
        call(leaf).square().sum().backward()
        return leaf.grad

    assert_close(gradient(lambda leaf: checkpoint(layer, leaf, use_reentrant=reentrant)), gradient(layer))


@pytest.mark.parametrize("offsets", [[0, 5, 5, 18], [0, 1, 1]])
def test_the_chunk_op_is_registered_correctly(offsets):
    q, real = torch.randn(offsets[-1], 2, 8), torch.rand(offsets[-1]) < 0.8
    arguments = (q, make(n_hashes=2).rotations, torch.tensor(offsets), real, [], 4, 1, 1, True)
    assert set(torch.library.opcheck(lsh_chunks, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "options",
    [{"n_buckets": 3}, {"n_buckets": []}, {"chunk_len": 0}, {"n_chunks_after": -1}, {"mode": "predict"}],
    ids=str,
)
def test_bad_settings_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        make(**options)


def test_one_layer_trains_through_bucketed_batches():
    layer = make(d_v=DIM, n_hashes=2).train()
    lengths = torch.randint(2, 60, (70,)).tolist()
    examples = [torch.randn(1, DIM) + 0.5 * torch.randn(length, DIM) for length in lengths]
    loader = DataLoader(
        examples, batch_sampler=LengthBucketSampler(lengths, [8, 16, 32], [8, 6, 4, 3]), collate_fn=list
    )
    optimiser, shapes, losses = torch.optim.Adam(layer.parameters(), 1e-2), set(), []
    for epoch in range(4):
        loader.batch_sampler.set_epoch(epoch)
        for batch in loader:
            x = nn.utils.rnn.pad_sequence(batch, batch_first=True)
            real = x.ne(0).any(-1)
            means = torch.cat([example.mean(0).expand_as(example) for example in batch])
            loss = F.mse_loss(layer(x, real)[real], means)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            shapes.add(x.shape[:2])
            losses.append(loss.item())
    assert len(shapes) > 15
    assert sum(losses[-10:]) < 0.2 * sum(losses[:10])


def test_a_causal_model_learns_to_duplicate_a_sequence():
    """The Reformer's task: predict the second w of 0 w 0 w, from farther away than the window reaches unsorted."""
    torch.manual_seed(0)
    symbols, half, width = 8, 12, 32
    attention = LSHSelfAttention(width, 2, 16, 16, causal=True, chunk_len=4, n_hashes=2, n_buckets=4)
    tokens, places, head = (
        nn.Embedding(symbols + 1, width),
        nn.Embedding(2 * half, width),
        nn.Linear(width, symbols + 1),
    )
    model = nn.ModuleList([attention, tokens, places, head])

    def second_half(batch_size):
        sequence = F.pad(torch.randint(1, symbols + 1, (batch_size, half - 1)), (1, 0)).repeat(1, 2)
        x = 0.3 * tokens(sequence) + places.weight
        return head(attention(x))[:, half:-1].flatten(0, 1), sequence[:, half + 1 :].flatten()

    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(300):
        optimiser.zero_grad()
        F.cross_entropy(*second_half(16)).backward()
        optimiser.step()
    model.eval()
    logits, targets = second_half(64)
    assert (logits.argmax(-1) == targets).float().mean() > 0.9
