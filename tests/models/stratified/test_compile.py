import pickle
import random

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from tests.models.scenes import batch_of, logits_and_gradients, scene, tiny_model

TWO_LEVELS = {"channels": [16, 24], "depths": [2, 1], "heads": [1, 2]}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def with_geometry(model, *scenes):
    batch = batch_of(*scenes)
    batch.geometry = model.geometry_builder(batch.xyz, batch.offsets)
    return batch


def compare_with_eager(backbone, backend, dtype, tolerance):
    model = tiny_model(**backbone)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16)
    for scenes in ([scene(200), scene(70)], [scene(90), scene(0), scene(1), scene(310)]):
        batch = with_geometry(model, *scenes)
        (expected, expected_gradients), (logits, gradients) = (
            logits_and_gradients(model, batch, autocast(forward)) for forward in (model, compiled)
        )
        assert logits.dtype == dtype
        assert (logits - expected).abs().max() <= tolerance * expected.abs().max()
        for name, gradient in expected_gradients.items():
            assert (gradients[name] - gradient).abs().max() <= tolerance * max(gradient.abs().max(), 1e-2), name


@pytest.mark.parametrize(
    ("backbone", "dtype"),
    [
        (TWO_LEVELS | {"depths": [2, 0], "activation_checkpointing": True}, torch.float32),
        (TWO_LEVELS | {"level0_attention": False, "sparse_key_scale": 0}, torch.bfloat16),
    ],
    ids=["float32", "bfloat16"],
)
def test_the_traced_graph_agrees_with_eager(backbone, dtype):
    compare_with_eager(backbone, "aot_eager", dtype, tolerance=1e-4 if dtype == torch.float32 else 2**-6)


@pytest.mark.slow
def test_inductor_agrees_with_eager():
    compare_with_eager(
        {"channels": [16, 16], "depths": [0, 1], "heads": [1, 1]}, "inductor", torch.float32, tolerance=1e-4
    )


def test_twenty_batches_of_different_points_and_scenes_compile_once():
    model, counter, rng = tiny_model(**TWO_LEVELS, drop_path=0.1), CompileCounter(), random.Random(0)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for index in range(20):
        batch = with_geometry(model, *(scene(rng.randint(60, 400), index) for _ in range((index + 1) % 4 + 1)))
        assert len(compiled(pickle.loads(pickle.dumps(batch)).to("cpu"))) == batch.num_points
    assert counter.frame_count == 1


@torch.no_grad()
def test_a_compiled_model_builds_missing_geometry_outside_its_graph():
    model, batch = tiny_model(**TWO_LEVELS).eval(), batch_of(scene(100))
    assert torch.equal(torch.compile(model, backend="eager")(batch), model(batch))
