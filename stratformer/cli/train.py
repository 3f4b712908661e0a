"""`stratformer train`: compose a config with Hydra and run it, once or for each value of a sweep."""

import argparse
import textwrap
from typing import Any

import yaml

from stratformer.cli._hydra import hydra_parser
from stratformer.errors import InputError
from stratformer.training.config.command import Command
from stratformer.training.config.overrides import options

_DESCRIPTION = """\
Train a model. Every argument is a Hydra override.

examples:
  stratformer train experiment=demo
  stratformer train experiment=lidar data.root=DIR run_dir=OUT
  stratformer train experiment=my_scans.yaml trainer=gpu trainer.devices=4

common settings:
  experiment=NAME|FILE       {experiments}
  data.root=DIR              the folder that holds train/ and val/
  run_dir=OUT                gets config.yaml, checkpoints/{{best,last}}.ckpt and metrics.json
  trainer.max_steps=N        shorten or lengthen the run, schedule included
  trainer=gpu                train on a GPU; trainer.devices=N uses several, or N processes on a CPU
  data.batch_points=N        points in a batch: lower it if memory runs out
  optimizer=adamw|sgd        or a file of your own, as for model/backbone and schedule, under --config-dir
  resume=true                continue the run in run_dir exactly where it stopped
  init_from=FILE             fine-tune a checkpoint, also on other classes
  logger=wandb|csv|none      W&B is offline unless you are logged in
  seed=N, optimizer.lr=X, loader.workers=N, threads=N, compile=true"""


def main(argv: list[str]) -> int:
    arguments = _parser().parse_intermixed_args(argv)
    if not arguments.overrides and not arguments.cfg:
        raise InputError("Name an experiment, such as `stratformer train experiment=demo`. --help lists them.")
    command = Command("train", arguments.overrides, arguments.config_dir)
    if arguments.cfg:
        print(yaml.safe_dump(command.compose(), allow_unicode=True, sort_keys=False), end="")
    elif arguments.multirun:
        command.sweep(_train)
    else:
        _train(command.compose(), arguments.overrides, command.name)
    return 0


def _train(config: dict[str, Any], overrides: list[str], name: str = "run") -> float | None:
    from stratformer.training.run.fit import run_on_all_ranks  # here, so that --help needs no torch

    outcome = run_on_all_ranks(config, name)
    if outcome.summary:
        print(f"\n{outcome.summary}")
    return outcome.scores[config["validation"]["monitor"]]


def _parser() -> argparse.ArgumentParser:
    experiments = ("\n" + " " * 29).join(textwrap.wrap(", ".join(options("experiment")) + ", or a YAML file", 70))
    parser = hydra_parser("train", _DESCRIPTION.format(experiments=experiments))
    parser.add_argument("-c", "--cfg", choices=["job"], help="print every setting instead of training")
    return parser
