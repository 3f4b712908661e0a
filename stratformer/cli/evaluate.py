"""`stratformer evaluate`: score checkpoints on a split, with settings composed by Hydra."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stratformer._files import check_folder, write_text
from stratformer.cli._hydra import hydra_parser
from stratformer.launch import launched
from stratformer.settings import require
from stratformer.training.config.command import Command
from stratformer.training.config.overrides import literal_path, split_override
from stratformer.training.run.folder import default_folder

if TYPE_CHECKING:
    from stratformer.evaluation.comparison import Result

_DESCRIPTION = """\
Score every point of a split. Every argument is a Hydra override.

  stratformer evaluate checkpoint=FILE data.root=DIR split=test run_dir=OUT
  stratformer evaluate --multirun checkpoint=FILE data.root=DIR +instances.min_score=0.3,0.5,0.7"""


def main(argv: list[str]) -> int:
    settings = files("stratformer.configs").joinpath("evaluate.yaml").read_text(encoding="utf-8")
    parser = hydra_parser("evaluate", _DESCRIPTION, f"settings:\n{settings.replace('%', '%%')}")
    arguments = parser.parse_intermixed_args(argv)
    given = [split_override(text) for text in arguments.overrides]
    paths = [path for key, value in given if key == "checkpoint" and (path := literal_path(value))]
    typed = dict(given)
    # Hydra would take `trainer=` and `logger=` for the config groups of training.
    overrides = [
        f"trainer.accelerator={value}" if key == "trainer" else text
        for (key, value), text in zip(given, arguments.overrides, strict=True)
        if key not in ("checkpoint", "logger")
    ]
    command, job = Command("evaluate", overrides, arguments.config_dir), partial(_evaluate, paths, typed.get("logger"))
    if not arguments.multirun:
        job(None, False, command.compose(), overrides)
        return 0

    # The jobs meet beside the results: the system's temporary folder may be memory, or local to a node.
    parent = Path(literal_path(typed.get("run_dir") or typed.get("hydra.sweep.dir", "")) or "runs").absolute()
    check_folder(parent)
    existing = next(folder for folder in (parent, *parent.parents) if folder.exists())
    with tempfile.TemporaryDirectory(prefix=".sweep-", dir=existing) as scratch:
        reuse = any(key.startswith(("instances", "evaluation.min_instance_points", "hydra/sweeper")) for key in typed)
        command.sweep(partial(job, Path(scratch), reuse))
        if rows := [json.loads(path.read_bytes()) for path in sorted(Path(scratch).glob("*.json"))]:
            from stratformer.evaluation.tables import sweep_table

            print(sweep_table(rows))
    return 0


def _evaluate(
    paths: list[str],
    logger: str | None,
    scratch: Path | None,
    reuse: bool,
    config: dict[str, Any],
    overrides: list[str],
) -> float | None:
    """Run one job, and return the score for a sweeper. `reuse` keeps the network's answers in `scratch`."""
    from stratformer.evaluation.checkpoints import find_checkpoints, run  # here, so that --help need not load torch
    from stratformer.evaluation.overrides import Settings

    listed, default_logger, monitor = (config.pop(key) for key in ("checkpoint", "logger", "monitor"))
    logger = logger or default_logger
    require(logger in ("wandb", "none", "null", None), f"logger must be wandb or none, not {logger!r}.")
    require(
        config["run_dir"] or not config["submission"] or launched().world_size == 1,
        "Set run_dir, so that all ranks write their submission files into one folder.",
    )
    paths = find_checkpoints(paths or ([listed] if isinstance(listed, str) else listed or []))
    with _run_dir(config.pop("run_dir")) as folder:
        settings = Settings(**config, run_dir=folder)
        results, comparison = run(paths, settings, overrides, partial(_report, logger), scratch if reuse else None)
    if comparison and launched().rank == 0:
        print(f"{comparison.summary()}\nWrote {folder / 'comparison.html'} and comparison.csv")
    if scratch:
        for number, result in enumerate(results):
            row = {**result.metrics, "scenes": {}, "details": {"overrides": [result.name, *overrides]}}
            write_text(scratch / f"{folder.name:0>9}-{number:09}.json", json.dumps(row))
    metrics = results[-1].metrics
    monitor = monitor or ("object_f1" if "object_f1" in metrics else "miou")
    require(monitor in results[-1].evaluation.names, f"monitor={monitor} is none of {results[-1].evaluation.names}.")
    return metrics[monitor]


@contextmanager
def _run_dir(given: str | None) -> Iterator[Path]:
    """A default folder is created to claim its name, and removed again if nothing goes into it."""
    folder = Path(given) if given else default_folder("evaluate")
    try:
        yield folder
    finally:
        if not given and not any(folder.iterdir()):
            folder.rmdir()


def _report(logger: str | None, result: Result) -> None:
    from stratformer.evaluation.tables import score_table

    metrics, folder = result.metrics, result.folder or Path()
    print(f"{result.name} on {metrics['split']}: {len(metrics['scenes'])} scenes, protocol {metrics['protocol']}\n")
    print(score_table(metrics) if metrics["oa"] is not None else "No point has a label to score against.")
    written = [path for name in ("metrics.json", "report.html", "submission") if (path := folder / name).exists()]
    print(f"Wrote {', '.join(map(str, written))}\n")
    if logger == "wandb":
        from stratformer.training.run.wandb_run import log_evaluation  # here, because Lightning is slow to import

        log_evaluation(result.evaluation, folder, metrics["split"], result.group)
