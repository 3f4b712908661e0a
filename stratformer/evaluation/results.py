"""The files that `evaluate` and `score` write: metrics.json, the report, and the worst scenes in 3D."""

from pathlib import Path
from typing import Any

import numpy as np

from stratformer._files import check_output
from stratformer.data.preprocessing import Preprocessing
from stratformer.evaluation.scores import Evaluation, write_metrics
from stratformer.metrics.object_errors import KINDS
from stratformer.settings import require
from stratformer.viz import write_report, write_view
from stratformer.viz.colourings import Colouring
from stratformer.viz.report import WORST_SCENES, worst_scenes

_VIEWS = [f"views/{rank}.html" for rank in range(WORST_SCENES)]
_LEGEND = [("no object error", "#a9c7c0"), *zip(KINDS, ("#f0453a", "#b488e0", "#f2913d", "#4f9be8"), strict=True)]


def check_results(folder: Path, overwrite: bool, flag: str) -> None:
    """Refuse before any work a folder in which results cannot be written, or would replace something."""
    require(
        not any((folder / "checkpoints").glob("*.ckpt")) or not (folder / "metrics.json").exists(),
        f"{folder} is a training run, whose metrics.json would be replaced. Choose another, such as {folder / 'val'}.",
    )
    for name in ("metrics.json", "report.html", *_VIEWS):
        check_output(folder / name, overwrite, flag)


def write_results(folder: Path, evaluation: Evaluation, metrics: dict[str, Any], preprocessing: Preprocessing) -> None:
    """Write the files, and add the views' names to `metrics`. That file comes last, and so shows that all are there."""
    up = (0.0, 0.0, 1.0) if preprocessing.rotation is None else tuple(preprocessing.rotation[2])
    for name, view in zip(worst_scenes(metrics["scenes"])[1], _VIEWS, strict=False):
        cloud = evaluation.samples[name]
        errors = cloud.fields.get("object_error", np.zeros(0, np.uint16))
        extra = [Colouring("Object errors", "classes", errors, _LEGEND)] if errors.any() else []
        first = extra[0].name if extra else "Error"
        write_view(cloud, folder / view, title=name, classes=evaluation.classes, up=up, first=first, extra=extra)
        metrics["details"]["scenes"][name]["view"] = view
    write_report(folder / "report.html", metrics, metrics["details"]["confusion"], evaluation.classes.names)
    write_metrics(folder / "metrics.json", metrics)
