"""What a GPU would mind, seen on a CPU: values that are read back, and tensors that are made on the default device."""

import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode

import stratformer
from stratformer.inference import Predictor
from stratformer.training import SegmentationModule
from tests.training.runs import Crash, train, with_callback

PACKAGE = Path(stratformer.__file__).parent
# The code that handles tensors on the model's device. Ops and geometry have paths for the CPU alone.
ON_THE_DEVICE = ("training/module", "training/optimisation", "losses/", "layers/", "models/")
READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique"}
FACTORIES = {"tensor", "zeros", "ones", "empty", "full", "arange", "linspace", "eye", "rand", "randn", "randperm"}


class Spy(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.reads, self.strays = Counter(), set()

    def __torch_function__(self, function, types, arguments=(), options=None):
        caller, name = sys._getframe(1), getattr(function, "__name__", "")
        if name in READS | FACTORIES and (file := Path(caller.f_code.co_filename)).is_relative_to(PACKAGE):
            place = file.relative_to(PACKAGE).as_posix()
            if place.startswith(ON_THE_DEVICE) and "geometry" not in place:
                if name in READS:
                    self.reads[place] += 1
                elif "device" not in (options or {}):
                    self.strays.add(f"{place}:{caller.f_lineno}")
        return function(*arguments, **options or {})


class Watched(SegmentationModule):
    steps, validations = [], []

    def optimizer_step(self, *arguments):
        with Spy() as spy:
            super().optimizer_step(*arguments)
        self.steps.append(spy)

    def validation_step(self, scenes, batch_idx):
        with Spy() as spy:
            super().validation_step(scenes, batch_idx)
        self.validations.append(spy)


@pytest.mark.parametrize("model", ["semantic", "panoptic"])
def test_a_step_waits_once_beside_its_loss_and_nothing_is_made_on_the_wrong_device(tmp_path, model):
    Watched.steps, Watched.validations = [], []
    run = [f"model={model}", f"module._target_={__name__}.Watched", "trainer.max_steps=2", "checkpoint_every_steps=1"]
    with pytest.raises(Crash):
        train(tmp_path, *run, *with_callback("CrashAt", step=1))
    assert train(tmp_path, *run, "resume=true") == 0
    predictor = Predictor(tmp_path / "checkpoints/best.ckpt")
    xyz = torch.rand(500, 3).numpy() * [3, 3, 1]
    with Spy() as prediction:
        predictor.predict(stratformer.PointCloud(xyz, {"rgb": (80 * xyz).astype("uint8")}))
    assert len(Watched.steps) == 2 and Watched.validations
    assert not {place for spy in (*Watched.steps, *Watched.validations, prediction) for place in spy.strays}
    for step in Watched.steps:
        matching = [place for place in step.reads if place.startswith("losses/") and model == "panoptic"]
        assert {place: count for place, count in step.reads.items() if place not in matching} == {
            "training/module.py": 1
        }
