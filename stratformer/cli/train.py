"""`stratformer train`: compose a config with Hydra and run it, once or for each value of a sweep."""

import argparse
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import OmegaConf

from stratformer.cli._hydra import compose, expand_sweep, experiment_file, literal_path, options, split_override
from stratformer.cli._messages import plain_warnings
from stratformer.errors import InputError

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
  checkpoint_every_steps=N   save last.ckpt this often
  resume=true                continue the run in run_dir exactly where it stopped
  init_from=FILE             fine-tune a checkpoint, also on other classes
  logger=wandb|csv|none      W&B is offline unless you are logged in
  seed=N, optimizer.lr=X, loader.workers=N, threads=N, compile=true"""


def main(argv: list[str]) -> int:
    arguments = _parser().parse_intermixed_args(argv)
    overrides = arguments.overrides
    if arguments.multirun:
        return _run_sweep(overrides)
    if not overrides and not arguments.cfg:
        raise InputError("Name an experiment, such as `stratformer train experiment=demo`. --help lists them.")
    config = _plain_config(overrides)
    if arguments.cfg:
        print(yaml.safe_dump(config, allow_unicode=True, sort_keys=False), end="")
        return 0

    from stratformer.training.run.fit import train  # here, so that --help and a mistyped override need not load torch

    _find_own_modules(overrides)
    with plain_warnings():
        train(config, _experiment_name(overrides))
    return 0


def _parser() -> argparse.ArgumentParser:
    experiments = ("\n" + " " * 29).join(textwrap.wrap(", ".join(options("experiment")) + ", or a YAML file", 70))
    parser = argparse.ArgumentParser(
        prog="stratformer train",
        description=_DESCRIPTION.format(experiments=experiments),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print every setting instead of training")
    parser.add_argument(
        "-m", "--multirun", action="store_true", help="run each value of KEY=A,B into OUT/0, OUT/1, ..."
    )
    return parser


def _plain_config(overrides: list[str]) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(compose("train", overrides), resolve=True))


def _experiment(overrides: list[str]) -> str | None:
    return dict(map(split_override, overrides)).get("experiment")


def _experiment_name(overrides: list[str]) -> str:
    value = _experiment(overrides)
    file = experiment_file(value) if value else None
    return file.stem if file else literal_path(value or "") or "run"


def _find_own_modules(overrides: list[str]) -> None:
    """Let a `_target_` name a module in the working folder or beside the experiment file."""
    file = experiment_file(_experiment(overrides) or "")
    for folder in (Path.cwd(), *([file.resolve().parent] if file else [])):
        if str(folder) not in sys.path:
            sys.path.append(str(folder))


def _run_sweep(overrides: list[str]) -> int:
    """Give each run a process of its own, so that it can start ranks and a failure does not end the others."""
    from stratformer.training.run.folder import default_folder

    runs = list(expand_sweep(overrides))
    first, *_ = [_plain_config(run) for run in runs]  # a mistake in any run shows before the first starts
    parent = Path(first["run_dir"] or default_folder(f"{_experiment_name(runs[0])}-sweep", first["resume"]))
    failed = []
    for number, run in enumerate(runs):
        varied = " ".join(override for override in run if override not in overrides)
        print(f"Run {number + 1} of {len(runs)}: {varied}", file=sys.stderr)
        command = [sys.executable, "-m", "stratformer", "train", *run, f"run_dir={parent / str(number)}"]
        status, stopped = _run_child(command)
        if stopped:
            return 128 + stopped
        if status:
            failed.append(f"{parent / str(number)} ({varied})")
    if failed:
        print(f"error: {len(failed)} of {len(runs)} runs failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


def _run_child(command: list[str]) -> tuple[int, int]:
    """Return the run's exit status and the stop signal that came meanwhile, or 0. The run gets time to save."""
    received = [0]

    def pass_on(number: int, frame: object) -> None:
        received.append(number)
        if number == signal.SIGTERM:  # the terminal sends Ctrl-C to the child itself
            child.terminate()

    child = subprocess.Popen(command)
    previous = {number: signal.signal(number, pass_on) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        return child.wait(), received[-1]
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
