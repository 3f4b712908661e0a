"""Labels files and arrays with a checkpoint."""

from __future__ import annotations

import inspect
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from stratformer._files import PathLike
from stratformer.checkpoint.format import Checkpoint
from stratformer.checkpoint.settings import InstanceSettings
from stratformer.errors import InputError
from stratformer.inference.colours import Narrowing
from stratformer.inference.engine import Engine, Projection
from stratformer.inference.frames import cloud_from_arrays, rough_extent
from stratformer.inference.labelled_copy import FileOptions, LabelledCopy, check_destination, is_same_file
from stratformer.inference.margins import Ground
from stratformer.inference.neighbours import Neighbours
from stratformer.inference.network import choose_device
from stratformer.inference.results import FileSummary, Prediction, object_records
from stratformer.inference.tiles.blocks import SpooledScene
from stratformer.inference.tiles.spool import ROWS_PER_PAGE
from stratformer.inference.tiles.voting import SceneVotes
from stratformer.io import PointCloud, open_cloud
from stratformer.settings import reject_unknown, require
from stratformer.structures.cloud import blank_filler

Progress = Callable[[int, int], object]

_SIMILAR_EXTENT = 0.4


class Predictor:
    """A checkpoint, ready to label point clouds of any size.

    Args:
        checkpoint: the file, which is loaded weights-only, or "airborne".
        device: "auto" takes a GPU if there is one.
        protocol: "single", "tta" (four turned copies) or "voting" (the papers' passes).
        scale: multiplies coordinates to give the training data's unit. Default: as the CRS says. Outputs keep theirs.
        up: the axis that points up in the input, such as "y" or "-z", or a vector. Default: as in the training data.
        tile_points, overlap: most voxels in a tile, and its margin as a fraction of its width. Default: as trained.
        workers: threads that prepare tiles. Default: none on a CPU, up to 8 beside a GPU.
        allow_import: import the user's own classes that the checkpoint names, which runs their code.
        progress: show a progress bar.
        instances: any of the `InstanceSettings`, such as `min_score`. Default: the checkpoint's.

    Attributes:
        checkpoint: as loaded, with these settings in place of its own.
        settings: the values of all that can change a label, beside the checkpoint itself.
    """

    def __init__(
        self,
        checkpoint: str | Path,
        *,
        device: str | torch.device = "auto",
        protocol: str = "single",
        scale: float | None = None,
        up: str | Sequence[float] | None = None,
        tile_points: int | None = None,
        overlap: float | None = None,
        workers: int | None = None,
        allow_import: bool = False,
        progress: bool = False,
        **instances: Any,
    ) -> None:
        reject_unknown(instances, _SETTINGS)
        require(scale is None or 0 < scale < np.inf, f"The scale must be a positive number, not {scale}.")
        self.checkpoint = loaded = Checkpoint.load(checkpoint, allow_import)
        if instances and not loaded.is_panoptic:
            raise InputError(f"{checkpoint} finds no objects, so it has no use for {', '.join(instances)}.")
        if unused := [name for name in ("max_masks", "duplicate_iou") if name in instances]:
            warnings.warn(f"{' and '.join(unused)} can change AP, but no label or object.", stacklevel=2)
        loaded.instances = asdict(InstanceSettings(**loaded.instances | instances)) if loaded.is_panoptic else {}
        loaded.tiling = loaded.tiling.with_changes(tile_points, overlap)
        up_axis: Any = loaded.preprocessing.up_axis if up is None else up
        loaded.preprocessing = replace(loaded.preprocessing, scale=scale, up_axis=up_axis)
        loaded.model.to(choose_device(device))
        self._engine = Engine(loaded, protocol, workers, check_input=True, with_masks=False)
        self.settings: dict[str, Any] = {"protocol": protocol, "scale": scale, "up": loaded.preprocessing.up_axis}
        self.settings |= {"tile_points": loaded.tiling.max_points, "overlap": loaded.tiling.overlap, **loaded.instances}
        self._upright_like = loaded.statistics if up is None else None
        self._progress = progress
        self._checked_extent = np.full(3, np.nan)
        self.neighbours = Neighbours(loaded.preprocessing)

    @property
    def classes(self) -> dict[int, str]:
        """The name of each code that `label` can hold."""
        return dict(zip(self.checkpoint.classes.output_codes, self.checkpoint.classes.names, strict=True))

    def predict(
        self, points: Any, /, *, probabilities: bool = False, features: bool = False, **fields: Any
    ) -> Prediction:
        """Label a file, a `PointCloud`, or an array with fields by name, such as `colour=rgb`.

        Args:
            points: an array is coordinates [N, 3] or [H, W, 3], or records with x, y, z and other fields.
            probabilities, features: return these too.
        """
        _refuse_settings(fields)
        require(np.ndim(probabilities) == np.ndim(features) == 0, "probabilities and features are True or False.")
        if isinstance(points, (str, os.PathLike, PointCloud)) and fields:
            raise InputError(f"The fields {', '.join(fields)} can only be given with an array of coordinates.")
        project = (lambda values: values) if features else None
        if isinstance(points, (str, os.PathLike)):
            with open_cloud(points) as reader:
                votes = self._run(self._spool(str(points), reader.chunks(ROWS_PER_PAGE)), project)
                xyz = np.concatenate([part.xyz for part in reader.chunks()]) if self.checkpoint.is_panoptic else None
            return self._prediction(votes, xyz, (votes.scene.num_rows,), probabilities, features)
        cloud, shape = (points, (len(points),)) if isinstance(points, PointCloud) else cloud_from_arrays(points, fields)
        cloud = cloud.with_xyz(blank_filler(cloud.xyz))
        # A sensor's next frame needs no second look at its unit and its up axis. A change would show in its extent.
        extent = rough_extent(cloud.xyz)
        familiar = bool((np.abs(extent - self._checked_extent) <= _SIMILAR_EXTENT * extent).all())
        votes = self._run(self._spool("The input", [cloud], familiar=familiar), project)
        self._checked_extent = self._checked_extent if familiar else extent
        return self._prediction(votes, cloud.xyz, shape, probabilities, features)

    def predict_file(
        self,
        source: PathLike,
        destination: PathLike,
        *,
        adjacent: Sequence[PathLike] = (),
        overwrite: bool = False,
        overwrite_input: bool = False,
        on_progress: Progress | None = None,
        before_replace: Callable[[Path], object] | None = None,
        **options: Any,
    ) -> FileSummary:
        """Write a copy of `source` with `pred_label`, `pred_score` and, for instance models, `pred_instance`.

        Args:
            destination: its extension gives the format. It appears whole or not at all.
            adjacent: files from which to borrow a margin. Those that are no neighbours are passed over.
            overwrite, overwrite_input: allow `destination` to be another file that exists, or `source`.
            on_progress: is told the points that are done, and their total.
            before_replace: gets the finished file under its hidden name, and may raise to discard it.
            options: those of `FileOptions`, such as `columns` and `classification`.
        """
        _refuse_settings(options)
        source, destination, wanted = Path(source), Path(destination), FileOptions(**options)
        require(not isinstance(adjacent, (str, os.PathLike)), "adjacent is a list of files, not one path.")
        check_destination(source, destination, overwrite, overwrite_input)

        def check_again(partial: Path) -> None:
            check_destination(source, destination, overwrite, overwrite_input)
            if before_replace is not None:
                before_replace(partial)

        with open_cloud(source, columns=wanted.columns) as reader:
            copy = LabelledCopy(reader, destination, self.checkpoint.classes, wanted)
            destination.parent.mkdir(parents=True, exist_ok=True)
            ground = Ground(self.neighbours.cell) if adjacent else None
            # Spilled points go beside the output, because the system's temporary folder may be memory.
            scene = self._spool(str(source), reader.chunks(ROWS_PER_PAGE), destination.parent, ground)
            others = [path for path in map(Path, adjacent) if not is_same_file(path, source)]
            lenders = self.neighbours.lend(scene, ground, others, wanted.columns) if ground and scene.num_usable else []
            votes = self._run(scene, Narrowing() if wanted.feature_colours else None, on_progress)
            copy.write(votes, self.checkpoint.is_panoptic, check_again)
        return copy.summary(lenders)

    def _spool(
        self,
        name: str,
        chunks: Iterable[PointCloud],
        scratch: Path | None = None,
        ground: Ground | None = None,
        familiar: bool = False,
    ) -> SpooledScene:
        preprocessing = self.checkpoint.preprocessing
        scene = SpooledScene(name, preprocessing, self.checkpoint.tiling, scratch)
        for points, chunk in preprocessing.read(chunks, name, upright_like=None if familiar else self._upright_like):
            scene.add(points, len(chunk))
            scene.unit_known = familiar or (chunk.units is not None and preprocessing.scale is None)
            if ground is not None:
                ground.add(points.xyz)
        return scene

    def _run(self, scene: SpooledScene, features: Projection | None, report: Progress | None = None) -> SceneVotes:
        if features is None and self.checkpoint.run.get("encoder_only"):
            raise InputError(
                "This checkpoint has no head, so it gives only features (--feature-colours, features=True). "
                "For labels, import it with --head, or fine-tune it with init_from."
            )
        with points_bar(Path(scene.name).name, scene.num_usable, self._progress) as bar:
            done = 0

            def advance(count: int) -> None:
                nonlocal done
                done += count
                bar.update(count)
                if report is not None:
                    report(done, scene.num_usable)

            advance(0)
            (votes,) = self._engine.run([scene], advance, features)
        return votes

    def _prediction(
        self, votes: SceneVotes, xyz: Any, shape: tuple[int, ...], probabilities: bool, features: bool
    ) -> Prediction:
        result = votes.rows(0, votes.scene.num_rows, probabilities)
        label = self.checkpoint.classes.decode(result.labels).astype(np.int32)
        rows = {"label": label, "score": result.scores, "probabilities": result.probabilities}
        if features:
            unseen = np.zeros((len(label), self.checkpoint.model.backbone.channels[0]), np.float32)
            rows["features"] = unseen if result.features is None else result.features
        objects = None
        if result.instances is not None and result.object_scores is not None:
            rows["instance"] = result.instances.astype(np.int32)
            objects = object_records(xyz, result.instances, label, np.append(result.object_scores, 0)[result.instances])
        shaped = {name: array.reshape(*shape, *array.shape[1:]) for name, array in rows.items() if array is not None}
        return Prediction(**shaped, objects=objects)


def _refuse_settings(keywords: dict[str, Any]) -> None:
    """A field may have a setting's name, but holds more values."""
    if misplaced := [name for name in keywords if name in _SETTINGS and np.size(keywords[name]) <= 3]:
        raise InputError(f"{misplaced[0]} is a setting of the constructor: Predictor(checkpoint, {misplaced[0]}=...).")


def points_bar(title: str | None, total: int, shown: bool, unit: str = " points") -> tqdm[Any]:
    """A progress bar that counts points and gives the time left."""
    pause = 0.1 if sys.stderr.isatty() else 30  # Keeps a job's log short.
    return tqdm(None, title, total, False, unit=unit, unit_scale=True, mininterval=pause, disable=not shown)


_SETTINGS = [*list(inspect.signature(Predictor).parameters)[1:-1], *asdict(InstanceSettings())]
