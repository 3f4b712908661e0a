"""`stratformer evaluate`: score checkpoints on a split, with settings composed by Hydra."""

import argparse
import csv
import os
import sys
import time
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from stratformer._files import atomic_path
from stratformer.checkpoint.format import Checkpoint, read_checkpoint_file
from stratformer.checkpoint.settings import EvaluationSettings
from stratformer.cli._hydra import compose, literal_path, split_override
from stratformer.cli._messages import plain_warnings
from stratformer.cli._ranks import launched_rank, process_group, run_ranks
from stratformer.cli._results import write_results
from stratformer.data.setup import open_dataset
from stratformer.errors import InputError
from stratformer.evaluation.overrides import with_overrides
from stratformer.evaluation.scenes import evaluate_scenes
from stratformer.evaluation.scores import Evaluation
from stratformer.evaluation.submission import write_scannet_submission
from stratformer.evaluation.tables import format_table, percent
from stratformer.inference.engine import choose_device
from stratformer.viz.report import SCORE_HEADINGS

Config = dict[str, Any]


def main(argv: list[str]) -> int:
    paths, config = _compose(_parser().parse_args(argv).overrides)
    if config["allow_import"]:
        sys.path.append(os.getcwd())
    run_dir = Path(config["run_dir"] or f"runs/evaluate-{time.strftime('%Y%m%d-%H%M%S')}")
    if any((run_dir / "checkpoints").glob("*.ckpt")) and (run_dir / "metrics.json").exists():
        raise InputError(
            f"{run_dir} is a training run, whose metrics.json would be replaced. "
            f"Choose another run_dir, such as {run_dir / config['split']}."
        )
    folders = [run_dir] if len(paths) == 1 else [run_dir / str(number) for number in range(len(paths))]
    for path in paths[1:]:  # A mistake in the last checkpoint shows before the first is run.
        _load(path, config)

    evaluations = []
    with plain_warnings(), process_group() as is_first_rank:
        for path, folder in zip(paths, folders, strict=True):
            shares = run_ranks(partial(_evaluate_share, path, config, folder), config["trainer"]["devices"])
            evaluations.append(Evaluation.pool(shares))
            if is_first_rank:
                _report(evaluations[-1], path, config, folder)
        if is_first_rank and len(paths) > 1:
            _compare(list(zip(paths, evaluations, strict=True)), config, run_dir)
    return 0


def _parser() -> argparse.ArgumentParser:
    settings = files("stratformer.configs").joinpath("evaluate.yaml").read_text(encoding="utf-8")
    parser = argparse.ArgumentParser(
        prog="stratformer evaluate",
        description="Score every point of a split. Every argument is a Hydra override.\n\n"
        "  stratformer evaluate checkpoint=FILE data.root=DIR split=test run_dir=OUT",
        epilog=f"settings:\n{settings.replace('%', '%%')}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    return parser


def _compose(overrides: list[str]) -> tuple[list[str], Config]:
    """The checkpoints, and the plain config."""
    pairs = [split_override(override) for override in overrides]
    paths = [path for key, value in pairs if key == "checkpoint" and (path := literal_path(value))]
    # `trainer=gpu` reads as it does for training, although here it is only a device.
    overrides = [f"trainer.accelerator={text[8:]}" if text.startswith("trainer=") else text for text in overrides]
    config: Any = OmegaConf.to_container(compose("evaluate", overrides), resolve=True)
    if not paths:
        raise InputError("Name the checkpoint: `stratformer evaluate checkpoint=FILE data.root=DIR`.")
    for switch in ("pool", "submission", "allow_import"):
        if not isinstance(config[switch], bool):
            raise InputError(f"{switch} must be true or false, not {config[switch]!r}.")
    if config["pool"] and len(paths) < 2:
        raise InputError("pool=true needs several checkpoints, one per fold: checkpoint=A checkpoint=B ...")
    if config["logger"] not in ("wandb", "none", None):
        raise InputError(f"logger must be wandb or none, not {config['logger']!r}.")
    if config["submission"] and not config["run_dir"] and launched_rank()[1] > 1:
        raise InputError("Set run_dir, so that all ranks write their submission files into one folder.")
    return paths, {**config, "split": str(config["split"])}


def _load(path: str, config: Config) -> Checkpoint:
    return with_overrides(Checkpoint.load(path, config["allow_import"]), config)


def _evaluate_share(path: str, config: Config, folder: Path, rank: int, world_size: int) -> Evaluation:
    """Ranks of a launcher exchange their results. Those that we started return theirs to us."""
    checkpoint = _load(path, config)
    scenes = open_dataset(checkpoint.dataset, config["data"]["root"]).scenes(config["split"])
    if launched_rank()[1] == 1:
        scenes, rank, world_size = scenes[rank::world_size], 0, 1
    folder.mkdir(parents=True, exist_ok=True)

    def submit(name: str, _points: object, result: Any) -> None:
        write_scannet_submission(folder / "submission", name, result, checkpoint.classes)

    with plain_warnings():
        return evaluate_scenes(
            checkpoint,
            scenes,
            device=choose_device(config["trainer"]["accelerator"]),
            rank=rank,
            world_size=world_size,
            protocol=EvaluationSettings(**checkpoint.evaluation).protocol,
            workers=config["loader"]["workers"],
            on_scene=submit if config["submission"] else None,
            verbose=True,
        )


def _report(evaluation: Evaluation, path: str, config: Config, folder: Path) -> None:
    split = config["split"]
    print(f"{path} on {split}: {len(evaluation.scenes)} scenes, protocol {evaluation.protocol}\n")
    print(evaluation.table() if evaluation.scores()["oa"] is not None else "No point has a label to score against.")
    write_results(evaluation, folder, split, path)
    if config["submission"]:
        print(f"Wrote {folder / 'submission'}")
    if config["logger"] == "wandb" and (run := read_checkpoint_file(path)["stratformer"]["run"]).get("wandb"):
        from stratformer.training.run.wandb_run import log_evaluation  # here, because Lightning is slow to import

        log_evaluation(evaluation, run, folder, split)


def _compare(results: list[tuple[str, Evaluation]], config: Config, run_dir: Path) -> None:
    """Print and write one row per checkpoint, and one for their pooled scenes if asked."""
    if config["pool"]:
        pooled = Evaluation.pool(evaluation for _, evaluation in results)
        print(f"\nPooled: {len(pooled.scenes)} scenes\n\n{pooled.table()}")
        write_results(pooled, run_dir, config["split"], [path for path, _ in results])
        results = [*results, ("pooled", pooled)]
    rows = [(name, evaluation.protocol, evaluation.scores()) for name, evaluation in results]
    keys = [key for key in SCORE_HEADINGS if any(key in scores for *_, scores in rows)]
    lines = [[name, protocol, *(percent(scores.get(key)) for key in keys)] for name, protocol, scores in rows]
    print("\n" + format_table(["checkpoint", "protocol", *(SCORE_HEADINGS[key] for key in keys)], lines))
    with (
        atomic_path(run_dir / "comparison.csv") as partial_file,
        partial_file.open("w", newline="", encoding="utf-8") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(["checkpoint", "protocol", *keys])
        writer.writerows([name, protocol, *map(scores.get, keys)] for name, protocol, scores in rows)
    print(f"Wrote {run_dir / 'comparison.csv'}")
