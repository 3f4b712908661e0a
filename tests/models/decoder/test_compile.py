import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from stratformer.losses import PanopticLoss
from tests.models.decoder.tiny import BACKBONE, LEARNED, batch_of, gradients, loss_settings, scene, tiny_model

pytestmark = pytest.mark.slow

SHALLOW = BACKBONE | {"channels": [8, 16], "depths": [0, 1], "heads": [1, 2]}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def step(model, forward, batch, dtype=torch.float32):
    model.zero_grad()
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        output = forward(batch)
        PanopticLoss(**loss_settings(model))(output, batch)["loss"].backward()
    return [output.semantic_logits, output.used, *(vars(p) for p in output.predictions)], gradients(model)


def test_twenty_batches_compile_whole_at_most_three_times_and_agree_with_eager():
    eager, counter = tiny_model(SHALLOW), CompileCounterWithBackend("aot_eager")
    model = copy.deepcopy(eager)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for index in range(20):
        # The three-point scene leaves queries unused, whose rows of the attention are fully masked.
        scenes = [scene(size + 7 * index) for size in (60, 25, 90, 40)[: 1 + (index + 1) % 4]]
        batch = batch_of(*scenes, *[scene(3)] * (index % 3 == 1), model=model)
        torch.testing.assert_close(step(model, compiled, batch), step(eager, eager, batch), rtol=1e-4, atol=1e-4)
    assert counter.frame_count <= 3


def compiled_and_eager(backend, dtype, **decoder):
    model = tiny_model(SHALLOW, **decoder)
    batch, results = batch_of(scene(70), scene(3), scene(40), model=model), []
    for forward in (torch.compile(model, fullgraph=True, dynamic=True, backend=backend), model):
        torch.manual_seed(0)
        results.append(step(model, forward, batch, dtype))
    return results


def test_compiled_agrees_with_eager_in_bfloat16():
    (outputs, grads), (expected_outputs, expected_grads) = compiled_and_eager("aot_eager", torch.bfloat16)
    torch.testing.assert_close(outputs, expected_outputs)
    for name, expected in expected_grads.items():  # sums in another order differ by a few steps of 2**-8
        assert (grads[name] - expected).abs().max() <= 2**-6 * max(expected.abs().max(), 1e-2), name


def test_the_other_options_trace_whole():
    options = LEARNED | {"rounds": 1, "superpoints": "max", "max_keys": [9], "dropout": 0.1}
    torch.testing.assert_close(*compiled_and_eager("eager", torch.float32, **options))
