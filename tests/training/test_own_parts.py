"""Parts written as people write them, rather than as the manual's examples are."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from torch import nn

from stratformer import PointBatch, load_model
from stratformer.errors import InputError
from stratformer.losses import SemanticLoss
from stratformer.losses.building import build_loss
from stratformer.training import SegmentationModule
from stratformer.training.config.command import compose
from tests.training.runs import SEMANTIC, Crash, load, same_weights, train, with_callback

HERE, STOCK = __name__, "lightning.pytorch.callbacks"
BATCH = PointBatch(torch.zeros(2, 3), torch.zeros(2, 1), torch.tensor([0, 2]), labels=torch.tensor([0, 1]))


class NumpyCosine(torch.optim.lr_scheduler.LRScheduler):
    def get_lr(self):
        return [rate * np.cos(self.last_epoch / 4) for rate in self.base_lrs]


@dataclass
class Cells:
    of_point: torch.Tensor


class KeepsAnObject(Callback):
    def state_dict(self):
        return {"cells": Cells(torch.zeros(1))}


class WithAWeight(SegmentationModule):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.weight = nn.Parameter(torch.ones(()))

    def training_step(self, batches, batch_idx):
        return super().training_step(batches, batch_idx) + self.weight


class Undefined:
    names = ("undefined",)

    def __init__(self, classes): ...

    def count(self, scene):
        return {"scenes": 1}

    def scores(self, totals):
        return {"undefined": np.nan}


class Doubled(SemanticLoss):
    def forward(self, logits, batch, totals):
        return 2 * super().forward(logits, batch, totals)["loss"]


class Bare(nn.Module):
    def forward(self, logits, batch):
        return logits.sum()


class Wrapping(nn.Module):
    def __init__(self, semantic):
        super().__init__()


def test_rates_that_numpy_computed_are_loaded_and_resumed(tmp_path):
    run = [*SEMANTIC, f"schedule._target_={HERE}.NumpyCosine", "checkpoint_every_steps=1"]
    assert train(tmp_path / "whole", *run) == 0
    with pytest.raises(Crash):
        train(tmp_path / "broken", *run, *with_callback("CrashAt", step=2))
    assert train(tmp_path / "broken", *run, "resume=true") == 0
    models = (load_model(tmp_path / name / "checkpoints/last.ckpt") for name in ("whole", "broken"))
    assert same_weights(*({"state_dict": model.state_dict()} for model in models))


def test_a_state_that_could_never_be_loaded_is_not_saved(tmp_path, capsys):
    assert train(tmp_path, *SEMANTIC, "trainer.max_steps=1", *with_callback(f"{HERE}.KeepsAnObject")) == 2
    assert "Cells" in capsys.readouterr().err and not list(tmp_path.glob("checkpoints/*"))


def test_a_subclass_trains_its_weights_and_an_undefined_score_keeps_the_latest_step(tmp_path):
    run = [f"module._target_={HERE}.WithAWeight", f"+evaluation.metrics.mine._target_={HERE}.Undefined"]
    run += ["validation.monitor=undefined", "validation.every_steps=2", "trainer.log_every_n_steps=0"]
    assert train(tmp_path, *SEMANTIC, *run) == 0
    assert load(tmp_path, "best")["global_step"] == 3 and load(tmp_path)["state_dict"]["weight"] < 1


def test_stock_callbacks_are_heard_and_pruned_weights_are_saved(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("lightning.pytorch._logger.handlers", [caplog.handler])
    run = [*with_callback(f"{STOCK}.ModelSummary"), "+trainer.limit_train_batches=1", "trainer.max_steps=2"]
    run += with_callback(f"{STOCK}.ModelPruning", pruning_fn="l1_unstructured", parameter_names=["weight"])
    assert train(tmp_path, *SEMANTIC, *run) == 0
    weight = load_model(tmp_path / "checkpoints/best.ckpt").head[0].weight
    assert "Trainable params" in caplog.text and (weight == 0).any()


def test_a_checkpoint_that_would_lack_the_averaged_weights_is_refused(tmp_path, capsys):
    extra = with_callback(f"{STOCK}.ModelCheckpoint", save_weights_only=True)
    assert train(tmp_path, *extra, *with_callback(f"{STOCK}.EMAWeightAveraging")) == 2
    assert "stratformer export" in capsys.readouterr().err


def test_a_loss_with_counts_may_return_a_scalar():
    loss = build_loss({"_target_": f"{HERE}.Doubled"}, None, "ab")
    assert loss(torch.zeros(2, 2), BATCH, loss.counts(BATCH)) == {"loss": pytest.approx(2 * np.log(2))}


def test_a_loss_need_not_take_the_built_in_ones_settings():
    config = compose("train", ["experiment=demo", f"loss._target_={HERE}.Bare"])
    assert build_loss(config["loss"], config["instance_loss"] | {"_target_": f"{HERE}.Wrapping"}, "ab")
    with pytest.raises(InputError, match=r"Bare does not take class_weights.*'~loss\.class_weights'"):
        build_loss(config["loss"] | {"class_weights": [1, 2]}, None, "ab")


def test_geometry_in_a_plain_dataclass_moves_with_its_batch():
    batch = PointBatch(BATCH.xyz, BATCH.features, BATCH.offsets, geometry=Cells(torch.zeros(2)))
    assert batch.to("meta").geometry.of_point.is_meta
