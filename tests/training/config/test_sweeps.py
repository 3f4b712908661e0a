"""Hydra's sweeps, plug-ins and folders."""

import json

import pytest
import yaml
from hydra.experimental.callback import Callback

from tests.training.runs import SEMANTIC, TINY, load, main, metrics, train

SHORT = (*SEMANTIC, "trainer.max_steps=1")


class Returns(Callback):
    """Sees what a sweeper sees."""

    def on_job_end(self, config, job_return, **_):
        with open(f"{job_return.hydra_cfg.hydra.runtime.output_dir}/returned.json", "w") as file:
            json.dump(job_return.return_value, file)


def seeds(folder):
    return [yaml.safe_load(path.read_text())["seed"] for path in sorted(folder.glob("*/config.yaml"))]


def test_a_grid_from_an_experiment_file_returns_each_runs_score(tmp_path):
    hydra = {"sweeper": {"params": {"seed": "range(1,3)"}}, "callbacks": {"mine": {"_target_": f"{__name__}.Returns"}}}
    (tmp_path / "grid.yaml").write_text(yaml.safe_dump({"defaults": ["demo", "_self_"], "hydra": hydra}))
    out = tmp_path / "a b,[é]"
    assert train(out, "--multirun", f"experiment={tmp_path}/grid.yaml", *SHORT, "validation.monitor=oa") == 0
    assert seeds(out) == [1, 2]
    for run in (out / "0", out / "1"):
        assert json.loads((run / "returned.json").read_text()) == metrics(run)["oa"]


def test_a_failed_run_does_not_stop_the_others(tmp_path, capsys):
    assert main(["train", "-m", *TINY, *SHORT, "optimizer.lr=-1,0.01", f"hydra.sweep.dir={tmp_path}"]) == 2
    errors = capsys.readouterr().err
    assert f"{tmp_path / '0'} failed" in errors and f"{tmp_path / '1'} failed" not in errors, errors
    assert load(tmp_path / "1")["global_step"] == 1


@pytest.mark.slow
def test_submitits_launcher_runs_a_class_from_the_config_dir(tmp_path):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    (tmp_path / "optimizer").mkdir()
    (tmp_path / "optimizer/mine.yaml").write_text("_target_: submitted_parts.Mine")
    (tmp_path / "submitted_parts.py").write_text("from torch.optim import RMSprop as Mine")
    own = ["--config-dir", str(tmp_path), "optimizer=mine"]
    assert train(tmp_path / "out", "--multirun", *own, *SHORT, "hydra/launcher=submitit_local", "seed=range(7,8)") == 0
    assert seeds(tmp_path / "out") == [7] and (tmp_path / "out/.submitit").is_dir()
    assert "square_avg" in load(tmp_path / "out/0")["optimizer_states"][0]["state"][0]


def test_hydra_run_dir_is_the_runs_folder(tmp_path):
    assert main(["train", *TINY, *SHORT, "seed=4", f"hydra.run.dir={tmp_path}/seed_${{seed}}"]) == 0
    assert load(tmp_path / "seed_4")["global_step"] == 1


def test_optuna_looks_for_the_highest_score(tmp_path, capsys):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    search = ("hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "optimizer.lr=interval(0.001,0.1)")
    assert train(tmp_path, "--multirun", *SHORT, *search) == 0
    best = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())["best_value"]
    assert best == max(metrics(tmp_path / run)["miou"] for run in "01") and "maximize" in capsys.readouterr().err


def test_a_search_is_told_which_way_a_score_of_ones_own_gets_better(tmp_path, capsys):
    (tmp_path / "hydra/sweeper").mkdir(parents=True)
    (tmp_path / "hydra/sweeper/search.yaml").write_text("direction: minimize")
    search = ("--multirun", "--config-dir", str(tmp_path), "hydra/sweeper=search", "validation.monitor=mine")
    assert train(tmp_path / "out", *search) == 2
    assert "hydra.sweeper.direction=maximize or minimize" in capsys.readouterr().err
