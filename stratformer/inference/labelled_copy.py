"""Writes a copy of a file with a scene's votes as new fields."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from stratformer._files import check_output
from stratformer.data.classes import ClassMap
from stratformer.errors import InputError
from stratformer.inference.classification import check_codes_fit, classification_note, new_classification
from stratformer.inference.colours import fit_colours
from stratformer.inference.results import FileSummary
from stratformer.inference.tiles.voting import SceneVotes
from stratformer.io import WRITABLE_SUFFIXES, CloudReader, PointCloud, copy_cloud
from stratformer.settings import require, settings

_COLOUR_FIELDS = [f"pred_feature_{channel}" for channel in range(3)]
_COLOUR_SAMPLES, _COLOUR_SAMPLE_ROWS = 10, 10_000


@settings()
class FileOptions:
    """How a file is read, and what its copy gets.

    Attributes:
        columns: names for the columns of a file that has none, such as "x y z red green blue".
        classification: also write the labels into the LAS classification.
        replace_ignored: there, also replace codes that belong to no class of the model, such as water.
        only_unclassified: there, replace only the codes 0 and 1.
        feature_colours: add `pred_feature_0` to `_2`, the principal components of the backbone's features.
    """

    columns: str | tuple[str, ...] | None = None
    classification: bool = False
    replace_ignored: bool = False
    only_unclassified: bool = False
    feature_colours: bool = False

    def __post_init__(self) -> None:
        require(self.classification or not self.replace_ignored, "--replace-ignored needs --classification.")
        require(self.classification or not self.only_unclassified, "--only-unclassified needs --classification.")
        both = self.replace_ignored and self.only_unclassified
        require(not both, "--replace-ignored and --only-unclassified contradict each other. Give one.")


def is_same_file(first: Path, second: Path) -> bool:
    return os.path.exists(first) and os.path.exists(second) and first.samefile(second)


def check_destination(source: Path, destination: Path, overwrite: bool, overwrite_input: bool) -> None:
    """Refuse to replace what the user has not given up."""
    if destination.suffix.lower() not in WRITABLE_SUFFIXES:
        raise InputError(f"Cannot write predictions to {destination}: use one of {', '.join(WRITABLE_SUFFIXES)}.")
    if (in_place := is_same_file(source, destination)) and not overwrite_input:
        raise InputError(f"The output would overwrite the input {source}. Choose another, or pass --overwrite-input.")
    check_output(destination, overwrite or in_place)


class LabelledCopy:
    """Made before the model runs, so that a copy that cannot be written is refused at once."""

    def __init__(self, reader: CloudReader, destination: Path, classes: ClassMap, options: FileOptions) -> None:
        reader.check_copyable(destination)
        if options.classification:
            check_codes_fit(classes, reader, destination)
        self._reader, self._destination, self._classes, self._options = reader, destination, classes, options
        self._counts, self._doubt = np.zeros(len(classes) + 1, np.int64), 0.0
        self._low, self._high = np.full(3, np.inf), np.full(3, -np.inf)
        self._object_scores: np.ndarray | None = None

    def write(self, votes: SceneVotes, panoptic: bool, before_replace: Callable[[Path], object]) -> None:
        options = self._options
        colours = _colouring(votes) if options.feature_colours else None

        def new_fields(chunk: PointCloud, rows: slice) -> dict[str, np.ndarray]:
            result = votes.rows(rows.start, rows.stop)
            self._take_note(chunk.xyz, result.labels, result.scores)
            fields = {"pred_label": self._classes.decode(result.labels).astype(np.int32), "pred_score": result.scores}
            if result.instances is not None:
                fields["pred_instance"] = result.instances.astype(np.int32)
                self._object_scores = result.object_scores
            if colours is not None:
                shades = np.zeros((len(chunk), 3), np.uint8) if result.features is None else colours(result.features)
                fields |= dict(zip(_COLOUR_FIELDS, shades.T, strict=True))
            if options.classification:
                fields["classification"] = new_classification(
                    chunk, result.labels, self._classes, options.replace_ignored, options.only_unclassified
                )
            return fields

        stale = [*([] if colours else _COLOUR_FIELDS), *([] if panoptic else ["pred_instance"])]
        note = classification_note(self._reader, options.only_unclassified) if options.classification else None
        copy_cloud(self._reader, self._destination, new_fields, remove=stale, before_replace=before_replace, note=note)

    def summary(self, lenders: list[str]) -> FileSummary:
        unlabelled, *counts = self._counts.tolist()
        bounds = [self._low.tolist(), self._high.tolist()] if sum(counts) else None
        class_points = dict(zip(self._classes.names, counts, strict=True))
        doubt = self._doubt / max(sum(counts), 1)
        objects = [] if self._object_scores is None else self._object_scores.tolist()
        return FileSummary(unlabelled + sum(counts), unlabelled, class_points, doubt, bounds, lenders, objects)

    def _take_note(self, xyz: np.ndarray, labels: np.ndarray, scores: np.ndarray) -> None:
        labelled = labels >= 0
        self._counts += np.bincount(labels + 1, minlength=len(self._counts))
        self._doubt += float(np.count_nonzero(labelled) - scores.sum(dtype=np.float64))
        axes = (xyz if labelled.all() else xyz[labelled]).T
        self._low = np.minimum(self._low, [axis.min(initial=np.inf) for axis in axes])
        self._high = np.maximum(self._high, [axis.max(initial=-np.inf) for axis in axes])


def _colouring(votes: SceneVotes) -> Callable[[np.ndarray], np.ndarray]:
    """Fitted on rows from all over the file, so that one colour means one thing everywhere."""
    num_rows = votes.scene.num_rows
    starts = range(0, num_rows, max(_COLOUR_SAMPLE_ROWS, num_rows // _COLOUR_SAMPLES))
    samples = [votes.rows(start, min(start + _COLOUR_SAMPLE_ROWS, num_rows)).features for start in starts]
    return fit_colours(np.concatenate([rows.copy() for rows in samples if rows is not None] or [np.zeros((0, 3))]))
