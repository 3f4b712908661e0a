"""Whether a scene's labels are a fair test: not trained on, and not written by this product."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from stratformer.errors import some_of
from stratformer.evaluation.scores import Evaluation
from stratformer.inference.classification import was_predicted
from stratformer.io import open_cloud
from stratformer.settings import require
from stratformer.structures.cloud import field_key


def mark_trained_on(evaluation: Evaluation, names: Sequence[str]) -> None:
    for name in names:
        evaluation.facts[name]["trained_on"] = True
    if names:
        evaluation.notes.append(
            f"NOT a held-out score: the checkpoint or an ancestor was trained on {len(names):,} of these "
            f"{len(evaluation.scenes):,} scenes ({some_of(names)})."
        )


def check_classifications(evaluation: Evaluation, files: dict[str, Path], label_field: str, remedy: str) -> None:
    """Refuse a truth that `predict --classification` made of the predictions, and note one that has changed since.

    Args:
        files: by scene, the file that holds its truth.
    """
    changed = []
    for name, path in files.items():
        if field_key(label_field) != "classification" or path.suffix.lower() not in (".las", ".laz"):
            continue
        with open_cloud(path) as reader:
            if was_predicted(reader):
                confusion = evaluation.values([name])["confusion"][:, :-1]
                require(
                    confusion.sum() > np.trace(confusion) and not was_predicted(reader, partly=True),
                    f"The classification of {path} is no truth: `stratformer predict --classification` wrote "
                    f"predictions into it, which would be scored against themselves. {remedy}",
                )
                changed.append(name)
    if changed:
        evaluation.notes.append(
            f"The truth of {some_of(changed)} began as a classification by `stratformer predict`. "
            "The scores hold only as far as people have corrected it."
        )
