"""Writes predictions into the LAS classification without losing what the model knows nothing about."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np

from stratformer.data.classes import ClassMap
from stratformer.errors import InputError
from stratformer.io import CloudReader, PointCloud

_LAS_SUFFIXES = (".las", ".laz")
_UNCLASSIFIED = (0, 1)  # Raw surveys hold only these, so they are replaced even where a class map ignores them.
_NOTES = [json.dumps({"version": 1, "classification_predicted": rows}) for rows in ("all", "unclassified")]


def check_codes_fit(classes: ClassMap, source: CloudReader, destination: Path) -> None:
    """Refuse before the model runs, rather than after."""
    if destination.suffix.lower() not in _LAS_SUFFIXES:
        raise InputError(f"{destination} is not LAS or LAZ, so it has no classification. Use pred_label instead.")
    is_las = source.path.suffix.lower() in _LAS_SUFFIXES
    largest = 31 if is_las and next(source.chunks(1)).header.point_format.id < 6 else 255
    for name, code in zip(classes.names, classes.output_codes, strict=True):
        if not 0 <= code <= largest:
            remedy = "Convert the file to point format 6 or above, or use" if 0 <= code <= 255 else "Use"
            raise InputError(
                f"The code {code} of class '{name}' does not fit the classification of {source.path}, "
                f"which holds 0 to {largest}. {remedy} pred_label instead."
            )


def new_classification(
    chunk: PointCloud, labels: np.ndarray, classes: ClassMap, replace_ignored: bool, only_unclassified: bool
) -> np.ndarray:
    """The chunk's classification with the predicted class indices `labels` [n] written in."""
    old = chunk.fields["classification"] if "classification" in chunk.fields else np.zeros(len(chunk), np.uint8)
    known = [] if only_unclassified else [code for codes in classes.codes for code in codes]
    replaced = (labels >= 0) & (np.isin(old, [*_UNCLASSIFIED, *known]) | replace_ignored)
    for index, codes in enumerate(classes.codes):
        if finer := [code for code in codes if code != classes.output_codes[index] and code not in _UNCLASSIFIED]:
            replaced &= ~((labels == index) & np.isin(old, finer))  # Low vegetation stays low.
    return np.where(replaced, classes.decode(labels), old)


def classification_note(source: CloudReader, only_unclassified: bool) -> str:
    """The note in a LAS file whose classification we write, so that nobody takes that for the truth."""
    partly = only_unclassified and was_predicted(source) == was_predicted(source, partly=True)
    return _NOTES[partly]


def was_predicted(source: CloudReader, partly: bool = False) -> bool:
    """Whether `predict` wrote the file's classification. With `partly`: whether it wrote only unclassified points'."""
    return source.note == _NOTES[True] or (source.note == _NOTES[False] and not partly)
