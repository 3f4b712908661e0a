"""Literal paths, experiment files and sweeps."""

from importlib.resources import files

import pytest
import yaml
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from stratformer.cli.main import main
from stratformer.errors import InputError
from stratformer.training.config.command import compose
from stratformer.training.settings import Settings

PIECES = ["a", " ", ",", "[", "]", "{", "}", "(", "é", "'", '"', "=", "$", "${", "\\", "#", ":", "*", "~", "1", "_"]


def printed_config(capsys, *overrides):
    assert main(["train", "--cfg", "job", *overrides]) == 0
    return yaml.safe_load(capsys.readouterr().out)


@settings(max_examples=8, phases=[Phase.generate])
@given(st.lists(st.sampled_from(PIECES), min_size=4, max_size=12).map(lambda pieces: "x" + "".join(pieces)))
def test_any_path_arrives_as_typed(path):
    config = compose("train", [f"data.root={path}", f"data.cache_dir={path}", f"run_dir={path}"])
    assert config["data"]["root"] == config["data"]["cache_dir"] == config["run_dir"] == path


@pytest.mark.parametrize(("typed", "meant"), [("2024_01", "2024_01"), ("'a,b'", "a,b"), ("null", None)])
def test_numbers_stay_text_and_hydras_quotes_and_null_work(typed, meant):
    assert compose("train", [f"run_dir={typed}"])["run_dir"] == meant


def test_null_switches_a_group_off():
    config = compose("train", ["experiment=null", "logger=null"])
    assert "logger" not in config and config["data"]["dataset"]["kind"] == "folder"


def test_an_experiment_file_picks_groups_and_yields_to_the_command_line(tmp_path, capsys):
    file = tmp_path / "mine.yml"
    file.write_text("defaults:\n  - override /model: panoptic\nseed: 5\noptimizer: {lr: 1e-3}\n", encoding="utf-8-sig")
    config = printed_config(capsys, f"experiment={file}", "seed=6")
    assert (config["seed"], config["optimizer"]["lr"]) == (6, 0.001) and "decoder" in config["model"]


def test_a_runs_config_composes_to_itself(tmp_path, capsys):
    config = printed_config(capsys, "experiment=s3dis", "logger=none")
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    assert printed_config(capsys, f"experiment={tmp_path / 'config.yaml'}") == config


@pytest.mark.parametrize("text", ["seed: [1", "- seed", "7", "defaults: 3", "defaults: [nothing]"])
def test_a_broken_experiment_file_is_an_input_error(tmp_path, text):
    (tmp_path / "broken.yaml").write_text(text)
    with pytest.raises(InputError):
        compose("train", [f"experiment={tmp_path / 'broken.yaml'}"])


def test_the_wandb_sweep_file_names_real_settings(capsys):
    sweep = yaml.safe_load(files("stratformer.configs").joinpath("sweep.yaml").read_text())
    assert sweep["command"][:2] == ["stratformer", "train"] and sweep["command"][-1] == "${args_no_hyphens}"
    chosen = {key: space.get("max") or space["values"][-1] for key, space in sweep["parameters"].items()}
    config = printed_config(capsys, *sweep["command"][2:-1], *(f"{key}={value}" for key, value in chosen.items()))
    assert Settings.from_config(config).groups.lr == chosen["optimizer.lr"]


def test_a_group_on_the_command_line_wins_over_a_runs_config(tmp_path):
    saved = compose("train", ["experiment=demo", "optimizer.lr=0.5", "data.root=a${b}"])
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(saved))
    config = compose("train", [f"experiment={tmp_path}/config.yaml", "optimizer=sgd", "logger=none", "trainer=gpu"])
    assert (config["optimizer"]["kind"], config["optimizer"]["lr"]) == ("sgd", 0.5) and not config.get("logger")
    assert (config["trainer"]["accelerator"], config["trainer"]["max_steps"]) == ("cuda", 150)
    assert config["data"]["root"] == "a${b}"


def test_a_file_in_the_config_dir_is_held_to_the_limits(tmp_path):
    rows = ["a0: &a0 [1, 1]", *(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]" for n in range(1, 40))]
    (tmp_path / "optimizer").mkdir()
    (tmp_path / "optimizer" / "vast.yaml").write_text("\n".join(rows))
    with pytest.raises(InputError, match=r"vast\.yaml expands to more than"):
        compose("train", ["experiment=demo", "optimizer=vast"], tmp_path)


@pytest.mark.parametrize("experiment", ["s3dis", "scannet_ptv3", "s3dis_decoder"])
def test_a_chosen_schedule_replaces_a_recipes(experiment):
    schedule = compose("train", [f"experiment={experiment}", "schedule=cosine"])["schedule"]
    assert schedule["name"] == "cosine" and "first" not in schedule


def test_chosen_epochs_and_rates_are_not_overruled(tmp_path):
    (tmp_path / "experiment").mkdir()
    own = "# @package _global_\ndefaults: [tabletop, _self_]\noptimizer: {lr: 0.1}\ntrainer: {max_epochs: 2}"
    (tmp_path / "experiment/mine.yaml").write_text(own)
    for overrides in (["experiment=mine"], ["experiment=tabletop", "optimizer.lr=0.1", "trainer.max_epochs=2"]):
        config = compose("train", overrides, tmp_path)
        assert config["trainer"]["max_steps"] is None and config["finetuning"] == {"lr_scale": None, "warmup": 0.3}
    config = compose("train", ["experiment=tabletop", "validation.every_epochs=2", "trainer.max_epochs=null"])
    assert config["validation"]["every_steps"] is None and config["trainer"]["max_steps"] == 7000


def test_a_setting_of_hydras_that_a_single_run_would_ignore_is_refused():
    with pytest.raises(InputError, match="only with --multirun"):
        compose("train", ["experiment=demo", "hydra.job.chdir=true"])


def test_a_folder_named_after_the_overrides_is_found_again(tmp_path):
    (tmp_path / "mine.yaml").write_text("seed: 1")
    overrides = [f"experiment={tmp_path}/mine.yaml", "hydra.run.dir=${hydra.job.override_dirname}"]
    assert compose("train", overrides)["run_dir"] == compose("train", overrides)["run_dir"]


def test_the_rate_in_a_chosen_optimisers_file_wins_over_the_experiments(tmp_path):
    (tmp_path / "optimizer").mkdir()
    (tmp_path / "optimizer/mine.yaml").write_text("_target_: torch.optim.Rprop\nlr: 1e-4\nweight_decay: 0.5")
    config = compose("train", ["experiment=lidar", "optimizer=mine", "optimizer.weight_decay=0"], tmp_path)
    assert (config["optimizer"]["lr"], config["optimizer"]["weight_decay"]) == (1e-4, 0)
    assert config["finetuning"]["lr_scale"] is None
