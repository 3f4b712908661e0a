import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from stratformer.losses import PanopticLoss
from tests.models.decoder.tiny import BACKBONE, LEARNED, batch_of, gradients, loss_settings, scene, tiny_model

pytestmark = pytest.mark.slow

SHALLOW = BACKBONE | {"channels": [8, 16], "depths": [1, 1], "heads": [1, 2]}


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


@pytest.mark.parametrize(
    ("decoder", "dtype"),
    [({}, torch.bfloat16), (LEARNED | {"rounds": 1, "superpoints": "max", "max_keys": [9]}, torch.float32)],
    ids=["bfloat16", "other options"],
)
def test_compiled_agrees_with_eager(decoder, dtype):
    model, batch = tiny_model(SHALLOW, **decoder), [scene(70), scene(3), scene(40)]
    batch = batch_of(*batch, model=model)
    results = []
    for forward in (torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager"), model):
        torch.manual_seed(0)
        results.append(step(model, forward, batch, dtype))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
