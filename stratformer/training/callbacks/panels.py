"""The W&B panels of a validation: tables, the confusion matrix, and scenes in 3D."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stratformer.data.points import Points
from stratformer.evaluation.scores import Evaluation
from stratformer.inference.tiles.voting import Segmentation
from stratformer.viz.palette import class_colour

_GREY, _RIGHT, _WRONG = (128, 128, 128), (205, 205, 205), (220, 40, 40)


@dataclass
class SceneView:
    """A fixed sample of a scene's points: `xyz` [n, 3] within a unit box, and by panel name their colours [n, 3]."""

    name: str
    xyz: np.ndarray
    colours: dict[str, np.ndarray]

    @classmethod
    def sample(cls, name: str, points: Points, segmentation: Segmentation, most_points: int) -> "SceneView":
        chosen = np.random.default_rng(0).choice(len(points), min(len(points), most_points), replace=False)
        points = points.take(np.sort(chosen))
        assert points.labels is not None
        truth, predicted = points.labels, segmentation.labels[points.rows]
        error = np.where((truth == predicted)[:, None], _RIGHT, _WRONG)
        colours = {
            "truth": _colours(truth),
            "prediction": _colours(predicted),
            "error": np.where((truth >= 0)[:, None], error, _GREY),
        }
        if segmentation.instances is not None:
            colours["instances"] = _colours(segmentation.instances[points.rows])
        xyz = points.xyz - points.xyz.mean(0)  # the viewer works in float32, too coarse for map coordinates
        return cls(name, (xyz / (np.ptp(xyz) or 1)).round(4), colours)


def scene_panels(views: list[SceneView]) -> dict[str, Any]:
    import wandb

    # Panels are numbered, as W&B makes file names of their keys, and a scene's name may hold any character.
    return {
        f"scene_{number}/{panel}": wandb.Object3D(np.hstack([view.xyz, colours]), caption=f"{view.name}: {panel}")
        for number, view in enumerate(views)
        for panel, colours in view.colours.items()
    }


def score_panels(evaluation: Evaluation, prefix: str) -> dict[str, Any]:
    """Return the per-class table and the confusion matrix (rows: truth; counts of points)."""
    import wandb

    iou = evaluation.scores()["iou"]
    names, confusion = list(iou), np.asarray(evaluation.confusion)
    truth, predicted = confusion.sum(1).tolist(), confusion.sum(0).tolist()
    right = confusion.diagonal().tolist()
    rows = [
        [name, iou[name], _ratio(right[k], truth[k]), _ratio(right[k], predicted[k]), truth[k]]
        for k, name in enumerate(names)
    ]
    cells = [[a, b, int(confusion[i, j])] for i, a in enumerate(names) for j, b in enumerate(names) if confusion[i, j]]
    columns: list[Any] = ["Actual", "Predicted", "nPredictions"]  # the fields of W&B's confusion chart
    chart = wandb.plot_table(
        "wandb/confusion_matrix/v1",
        wandb.Table(columns=columns, data=cells),
        {column: column for column in columns},
        {"title": f"Confusion on {prefix}"},
    )
    table = wandb.Table(columns=["class", "iou", "recall", "precision", "points"], data=rows)
    return {f"{prefix}/classes": table, f"{prefix}/confusion": chart}


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _colours(ids: np.ndarray) -> np.ndarray:
    distinct, index = np.unique(ids, return_inverse=True)
    return np.array([list(bytes.fromhex(class_colour(int(number))[1:])) for number in distinct])[index]
