"""Starting a Weights & Biases run without ever prompting, and logging to it."""

import logging
import netrc
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from lightning.pytorch.loggers import Logger

from stratformer.evaluation.scores import Evaluation
from stratformer.training.callbacks.panels import score_panels
from stratformer.training.callbacks.tracking import Guard, flat_scores
from stratformer.training.settings import WandbSettings

log = logging.getLogger(__name__)

STEP = "trainer/global_step"
_CONNECT_SECONDS = 30


class WandbLogger(Logger):
    """Logs against the trainer's step, which stays right when a resumed run repeats some steps."""

    name = "wandb"
    version = 0

    def __init__(self, run: Any) -> None:
        super().__init__()
        self.experiment = run
        run.define_metric(STEP, hidden=True)
        run.define_metric("*", step_metric=STEP)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self.experiment.log({**metrics, STEP: step})

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        self.experiment.config.update(params, allow_val_change=True)


def new_address(settings: WandbSettings, name: str) -> dict[str, Any]:
    """Return where a new run goes. Its checkpoints store this, for resuming it and for evaluations to join it."""
    run_id = os.environ.get("WANDB_RUN_ID") or secrets.token_hex(4)
    name = settings.name or name
    return {
        "id": run_id,
        "name": name,
        "project": settings.project,
        "entity": settings.entity,
        "group": settings.group or f"{name[:100]}-{run_id}",
    }


def start_run(address: Mapping[str, Any], folder: Path, mode: str | None, **options: Any) -> Any:
    """Start or continue the run at `address`: online if somebody is logged in and W&B answers, otherwise offline."""
    import wandb

    def start(mode: str | None, **settings: Any) -> Any:
        resume = "allow" if mode in (None, "online") else None
        settings = {"init_timeout": _CONNECT_SECONDS, "quiet": True, **settings}
        return wandb.init(**address, **options, dir=folder, mode=mode, resume=resume, settings=settings)  # type: ignore[arg-type]

    folder.mkdir(parents=True, exist_ok=True)
    mode = mode or os.environ.get("WANDB_MODE")
    if mode == "disabled":
        return start(mode)
    if mode not in ("offline", "dryrun") and _logged_in():
        try:
            return start(mode)
        except Exception as error:
            log.warning("W&B cannot be reached: %s", error)
            with suppress(SystemExit):  # W&B's service keeps the failed run's id taken, and may exit with an error
                wandb.teardown()
    run = start("offline", silent=True, console="off")
    log.info("W&B is offline. To upload this run later: wandb sync %s", Path(run.dir).parent)
    return run


def log_evaluation(evaluation: Evaluation, folder: Path, split: str, group: str | None = None) -> None:
    """Log an evaluation as a job of its own, where W&B's own variables say. A failure is only a warning."""
    if isinstance(folder, Mapping):  # the old call
        folder, split, group = split, group, (folder.get("wandb") or {}).get("group")
    address = {"id": secrets.token_hex(4), "project": os.environ.get("WANDB_PROJECT", "stratformer"), "group": group}
    with Guard()("Logging to W&B"):
        job = start_run(address, folder, None, job_type="evaluation", config={"split": split})
        try:
            job.log({**flat_scores(evaluation.scores(), split), **score_panels(evaluation, split)})
        finally:
            job.finish()


def _logged_in() -> bool:
    """Look where W&B keeps a login. Its own check would prompt for one."""
    import wandb

    settings = wandb.setup().settings
    if settings.api_key or os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    files = [os.environ["NETRC"]] if "NETRC" in os.environ else ["~/.netrc", "~/_netrc"]
    for file in files:
        with suppress(OSError, netrc.NetrcParseError):
            if urlparse(settings.base_url).netloc in netrc.netrc(os.path.expanduser(file)).hosts:
                return True
    return False
