"""Sends each validation's panels to W&B."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger

from stratformer.data.points import Points
from stratformer.inference.tiles.voting import Segmentation
from stratformer.ranks import gather_lists
from stratformer.training.callbacks.panels import SceneView, scene_panels, score_panels
from stratformer.training.run.failures import Guard

_SCENE_PANEL_ROUNDS = 5


class Dashboard(Callback):
    """Logs tables, the scenes named in `shown` in 3D, and at the end the checkpoint `upload`, if one is given."""

    def __init__(self, shown: list[str], most_points: int, upload: Path | None) -> None:
        self.shown, self.most_points, self.upload = shown, most_points, upload
        self._views: list[SceneView] = []
        self._round = -1
        self._guard = Guard()

    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        # Only a few times a run, as 3D panels take megabytes.
        before, self._round = self._round, _SCENE_PANEL_ROUNDS * trainer.global_step // pl_module.total_steps
        pl_module.on_scene = self._sample if self.shown and before != self._round else None

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        views, self._views = sorted(gather_lists(self._views), key=lambda view: self.shown.index(view.name)), []
        for logger in () if trainer.sanity_checking else _loggers(trainer):
            with self._guard("Logging W&B panels"):
                logger.log_metrics(score_panels(pl_module.evaluation, "val") | scene_panels(views), trainer.global_step)

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        for run in (logger.experiment for logger in _loggers(trainer) if self.upload):
            with self._guard("Storing the checkpoint in W&B"):
                run.log_artifact(str(self.upload), name=f"model-{run.id}", type="model", aliases=["best"])

    def _sample(self, name: str, points: Points, segmentation: Segmentation) -> None:
        if name in self.shown and len(points):
            with self._guard("Sampling a scene for W&B"):
                self._views.append(SceneView.sample(name, points, segmentation, self.most_points))


def _loggers(trainer: Trainer) -> list[WandbLogger]:
    return [logger for logger in trainer.loggers if isinstance(logger, WandbLogger) and trainer.is_global_zero]
