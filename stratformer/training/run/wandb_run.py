"""Lightning's loggers, which here never prompt and never end a run."""

import logging
import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger, WandbLogger

from stratformer.evaluation.scores import Evaluation
from stratformer.launch import launched
from stratformer.training.callbacks.panels import score_panels
from stratformer.training.callbacks.tracking import flat_scores
from stratformer.training.run.build import build_plugin
from stratformer.training.run.failures import Guard
from stratformer.training.settings import Settings, WandbSettings

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 30


def start_loggers(settings: Settings, folder: Path, facts: Mapping[str, Any], cleanup: ExitStack) -> list[Logger]:
    """Return the run's loggers, which have been given its config and `facts`."""
    outer_run = getattr(sys.modules.get("wandb"), "run", None)  # a notebook's, which Lightning logs into
    loggers = [
        build_plugin(section, f"logger.{name}", save_dir=str(folder))
        for name, section in (settings.config.get("logger") or {}).items()
        if section and not (name == "wandb" and settings.wandb)
    ]
    if chosen := settings.wandb:
        with Guard()("Starting W&B"):
            loggers.append(start_wandb(chosen, folder, job_type="train", **facts["wandb"]))
    for logger in loggers:
        guard = Guard()(type(logger).__name__)
        for method in ("log_metrics", "log_hyperparams", "save", "finalize"):
            setattr(logger, method, guard(getattr(logger, method)))
        logger.log_hyperparams({**settings.config, "run": dict(facts)})
        if isinstance(logger, WandbLogger) and not outer_run:  # or the next run of this process would log into it
            cleanup.callback(guard(lambda logger: logger.experiment.finish(int(any(sys.exc_info())))), logger)
    return loggers


def start_wandb(chosen: WandbSettings, folder: Path, **options: Any) -> WandbLogger:
    """Start or continue a run: online if somebody is logged in and W&B answers, otherwise offline."""
    import wandb

    def start(mode: str | None, **settings: Any) -> WandbLogger:
        logger = WandbLogger(
            chosen.name or os.environ.get("WANDB_NAME") or folder.resolve().name,
            os.environ.get("WANDB_DIR") or folder,
            project=chosen.project or os.environ.get("WANDB_PROJECT") or "stratformer",
            entity=chosen.entity,
            tags=chosen.tags or None,
            mode=mode,
            settings={"init_timeout": _CONNECT_SECONDS, "quiet": True, **settings},
            **options,
        )
        logger._wandb_init.pop("anonymous", None)  # Lightning always passes this, and W&B warns that it has gone.
        _ = logger.experiment  # this starts it
        return logger

    mode = chosen.mode or os.environ.get("WANDB_MODE")
    if mode == "disabled" or launched().rank:
        return start("disabled")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        if mode not in ("offline", "dryrun") and wandb.login(prompt=False, verify=False):
            return start(mode)
    except Exception as error:
        log.warning("W&B cannot be reached: %s", error)
        with suppress(SystemExit):  # W&B's service keeps the failed run's id taken, and may exit with an error
            wandb.teardown()
    logger = start("offline", silent=True, console="off")
    log.info("W&B is offline. To upload this run later: wandb sync %s", Path(logger.experiment.dir).parent)
    return logger


def log_evaluation(evaluation: Evaluation, folder: Path, split: str, group: str | None = None) -> None:
    """Log an evaluation as a job of its own, where W&B's own variables say. A failure is only a warning."""
    with Guard()("Logging to W&B"):
        options = {"id": os.urandom(4).hex(), "group": os.environ.get("WANDB_RUN_GROUP") or group}
        job = start_wandb(WandbSettings(), folder, job_type="evaluation", config={"split": split}, **options).experiment
        try:
            job.log({**flat_scores(evaluation.scores(), split), **score_panels(evaluation, split)})
        finally:
            job.finish()
