"""Sends each validation's panels to W&B."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from stratformer.training.callbacks.panels import scene_panels, score_panels
from stratformer.training.callbacks.tracking import Guard
from stratformer.training.run.wandb_run import WandbLogger


class Dashboard(Callback):
    """Logs tables and 3D panels, and at the end the checkpoint `upload`, if one is given. For rank 0 only."""

    def __init__(self, logger: WandbLogger, upload: Path | None) -> None:
        self.logger = logger
        self.upload = upload
        self._guard = Guard()

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        with self._guard("Logging W&B tables"):
            self.logger.log_metrics(score_panels(pl_module.evaluation, "val"), trainer.global_step)
        if pl_module.views:
            with self._guard("Logging W&B 3D panels"):
                self.logger.log_metrics(scene_panels(pl_module.views), trainer.global_step)

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self.upload is not None:
            with self._guard("Storing the checkpoint in W&B"):
                run = self.logger.experiment
                run.log_artifact(str(self.upload), name=f"model-{run.id}", type="model", aliases=["best"])
