"""Labels files and arrays with a checkpoint."""

from __future__ import annotations

import itertools
import math
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from stratformer.checkpoint.format import Checkpoint
from stratformer.data.points import Points
from stratformer.errors import InputError
from stratformer.inference.classification import check_codes_fit, new_classification
from stratformer.inference.engine import Engine, choose_device
from stratformer.inference.tiles.blocks import SpooledScene
from stratformer.inference.tiles.spool import ROWS_PER_PAGE
from stratformer.inference.tiles.voting import SceneVotes, Segmentation
from stratformer.io import WRITABLE_SUFFIXES, CloudReader, PointCloud, copy_cloud, open_cloud

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Prediction:
    """One entry per input row.

    Attributes:
        label: int32 [N], the class's output code; -1 for a non-finite, withheld or noise row.
        score: float32 [N], that class's probability; 0 for such a row.
        instance: int32 [N], numbered from 0 by falling score; -1 for none. None for a semantic model.
    """

    label: np.ndarray
    score: np.ndarray
    instance: np.ndarray | None = None


@dataclass(frozen=True)
class FileSummary:
    """What `predict_file` wrote: the number of rows, and how many of them are non-finite, withheld or noise."""

    num_points: int
    num_unlabelled: int


class Predictor:
    """A checkpoint, ready to label point clouds of any size.

    Args:
        checkpoint: the file. It is loaded weights-only.
        device: "auto" takes a GPU if there is one.
        protocol: "single", "tta" (four turned copies) or "voting" (the papers' passes).
        scale: multiplies coordinates to give the training data's unit, such as 0.3048 for feet. Outputs keep theirs.
        tile_points, overlap: most voxels in a tile, and its margin as a fraction of its width. Default: as trained.
        workers: threads that prepare tiles. Default: none on a CPU, up to 8 beside a GPU.
        allow_import: import the user's own classes that the checkpoint names, which runs their code.
        progress: show a progress bar.
    """

    def __init__(
        self,
        checkpoint: PathLike,
        *,
        device: str | torch.device = "auto",
        protocol: str = "single",
        scale: float = 1.0,
        tile_points: int | None = None,
        overlap: float | None = None,
        workers: int | None = None,
        allow_import: bool = False,
        progress: bool = False,
    ) -> None:
        if not 0 < scale < math.inf:
            raise InputError(f"The scale must be a positive number, not {scale}.")
        self._checkpoint = Checkpoint.load(Path(checkpoint), allow_import)
        self._checkpoint.tiling = self._checkpoint.tiling.with_changes(tile_points, overlap)
        self._checkpoint.model.to(choose_device(device))
        self._engine = Engine(self._checkpoint, protocol, workers, check_input=True)
        self._scale, self._progress = scale, progress
        self._footprints: dict[tuple[Path, int], np.ndarray] = {}

    @property
    def classes(self) -> dict[int, str]:
        """The name of each code that `label` can hold."""
        return dict(zip(self._checkpoint.classes.output_codes, self._checkpoint.classes.names, strict=True))

    def predict(self, points: PathLike | PointCloud | np.ndarray | torch.Tensor, /, **fields: Any) -> Prediction:
        """Label a file, a `PointCloud`, or coordinates [N, 3] with fields by name, such as `colour=rgb`."""
        if isinstance(points, (str, os.PathLike, PointCloud)) and fields:
            raise InputError(f"The fields {', '.join(fields)} can only be given with an array of coordinates.")
        if isinstance(points, (str, os.PathLike)):
            scene = self._spool(str(points), open_cloud(points).chunks(ROWS_PER_PAGE))
        elif isinstance(points, PointCloud):
            scene = self._spool("The input", [points])
        else:
            arrays = {name: _to_array(values) for name, values in fields.items()}
            scene = self._spool("The input", [PointCloud(_to_array(points), arrays)])
        return self._prediction(self._run(scene).rows(0, scene.num_rows))

    def predict_file(
        self,
        source: PathLike,
        destination: PathLike,
        *,
        adjacent: Sequence[PathLike] = (),
        columns: str | None = None,
        classification: bool = False,
        replace_ignored: bool = False,
        overwrite_input: bool = False,
    ) -> FileSummary:
        """Write a copy of `source` with `pred_label`, `pred_score` and, for instance models, `pred_instance`.

        Args:
            destination: its extension gives the format. It appears whole or not at all.
            adjacent: files from which to borrow a margin. Distant ones, and `source` itself, are passed over.
            columns: names for the columns of a file that has none, such as "x y z red green blue".
            classification: also write the labels into the LAS classification.
            replace_ignored: there, also replace codes that belong to no class of the model, such as water.
            overwrite_input: allow `destination` to be `source`.
        """
        reader, destination = open_cloud(source, columns=columns), Path(destination)
        _check_destination(reader.path, destination, overwrite_input)
        if classification:
            check_codes_fit(self._checkpoint.classes, reader, destination)
        destination.parent.mkdir(parents=True, exist_ok=True)
        # Spilled points go beside the output, because the system's temporary folder may be memory.
        scene = self._spool(str(source), reader.chunks(ROWS_PER_PAGE), destination.parent)
        for path in adjacent:
            self._borrow(scene, reader.path, Path(path), columns)
        votes = self._run(scene)

        def new_fields(chunk: PointCloud, rows: slice) -> dict[str, np.ndarray]:
            result = votes.rows(rows.start, rows.stop)
            predicted = vars(self._prediction(result))
            fields = {f"pred_{name}": values for name, values in predicted.items() if values is not None}
            if classification:
                classes = self._checkpoint.classes
                fields["classification"] = new_classification(chunk, result.labels, classes, replace_ignored)
            return fields

        copy_cloud(reader, destination, new_fields, remove=[] if self._checkpoint.is_panoptic else ["pred_instance"])
        return FileSummary(scene.num_rows, scene.num_rows - scene.num_usable)

    def _spool(self, name: str, chunks: Iterable[PointCloud], scratch: Path | None = None) -> SpooledScene:
        scene = SpooledScene(name, self._checkpoint.preprocessing, self._checkpoint.tiling, scratch)
        for points, num_rows in self._usable_points(name, chunks):
            scene.add(points, num_rows)
        return scene

    def _usable_points(self, name: str, chunks: Iterable[PointCloud]) -> Iterator[tuple[Points, int]]:
        first_row = 0
        for chunk in chunks:
            points = self._checkpoint.preprocessing.select(chunk, name, first_row=first_row)
            yield replace(points, xyz=points.xyz * self._scale), len(chunk)
            first_row += len(chunk)

    def _borrow(self, scene: SpooledScene, source: Path, path: Path, columns: str | None) -> None:
        try:
            if path.samefile(source):
                return
            key = (path, path.stat().st_mtime_ns)
            if key not in self._footprints:
                self._footprints[key] = self._footprint(open_cloud(path, columns=columns))
            low, high = self._footprints[key]
            if np.maximum(low - scene.high, scene.low - high)[:2].max() <= scene.reach:
                for points, _ in self._usable_points(
                    str(path), open_cloud(path, columns=columns).chunks(ROWS_PER_PAGE)
                ):
                    scene.borrow(points)
        except (InputError, OSError) as error:  # One bad file must not fail all of its neighbours.
            warnings.warn(f"No margin is borrowed from {path}. {error}", stacklevel=1)

    def _footprint(self, reader: CloudReader) -> np.ndarray:
        """[2, 3]: a box around the file's points, in the model's units and with z up. NaN if it has none."""
        bounds, rotation = reader.bounds(), self._checkpoint.preprocessing.rotation
        corners = np.array(list(itertools.product(*np.where(np.isfinite(bounds), bounds, np.nan).T))) * self._scale
        corners = corners if rotation is None else corners @ rotation.T
        return np.stack([corners.min(axis=0), corners.max(axis=0)])

    def _run(self, scene: SpooledScene) -> SceneVotes:
        with tqdm(
            desc=Path(scene.name).name,
            total=scene.num_usable,
            unit=" points",
            unit_scale=True,
            leave=False,
            mininterval=0.1 if sys.stderr.isatty() else 30,  # Keeps a job's log short.
            disable=not self._progress,
        ) as bar:
            (votes,) = self._engine.run([scene], bar.update)
        return votes

    def _prediction(self, result: Segmentation) -> Prediction:
        label = self._checkpoint.classes.decode(result.labels).astype(np.int32)
        return Prediction(label, result.scores, None if result.instances is None else result.instances.astype(np.int32))


def _to_array(values: Any) -> np.ndarray:
    return values.detach().cpu().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)


def _check_destination(source: Path, destination: Path, overwrite_input: bool) -> None:
    if destination.suffix.lower() not in WRITABLE_SUFFIXES:
        raise InputError(f"Cannot write predictions to {destination}: use one of {', '.join(WRITABLE_SUFFIXES)}.")
    if not overwrite_input and destination.exists() and destination.samefile(source):
        raise InputError(f"The output would overwrite the input {source}. Choose another, or pass --overwrite-input.")
