"""`train` as a notebook calls it."""

import hydra
import pytest

from stratformer.errors import InputError
from stratformer.training import train
from tests.training.runs import SEMANTIC, TINY, metrics


def test_overrides_and_a_composed_config_give_the_scores_of_metrics_json(tmp_path):
    with hydra.initialize_config_module("stratformer.configs", version_base="1.3"):
        composed = train(hydra.compose("train", [*TINY, *SEMANTIC, f"run_dir={tmp_path}/composed"]))
        scores = train([*TINY, *SEMANTIC, f"run_dir={tmp_path}/listed"])
    assert scores == composed == {name: metrics(tmp_path / "listed")[name] for name in ("miou", "macc", "oa", "iou")}


def test_several_devices_are_refused_by_name(tmp_path):
    with pytest.raises(InputError, match=r"trainer\.devices=2.*stratformer train"):
        train([*TINY, "trainer.devices=2", f"run_dir={tmp_path}"])
