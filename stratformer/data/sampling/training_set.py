"""Training samples: augmented crops of prepared scenes, each a pure function of the seed and its key."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np

from stratformer.data.augment.pipeline import Augmentations
from stratformer.data.classes import IGNORED, ClassMap, Names
from stratformer.data.points import Points
from stratformer.data.preprocessing import Preprocessing
from stratformer.data.samples import Sample
from stratformer.data.sampling.plan import BatchPlan, SampleKey
from stratformer.data.store.prepared import PreparedScene
from stratformer.data.store.statistics import nearest_rows
from stratformer.settings import Count, Fraction, require, settings

_SAMPLE_STREAM = 2
# A square in a disc covers 64% of it, and thinning empties voxels, so a crop is cut from a disc with more of them.
_SLACK, _SLACK_WITHIN_HALO = 3.0, 1.0
_VOXEL_GROWTH = 2  # augmentation may spread a scene over this many times its voxels; any more are cropped
_MEASURED_CROPS = 16


@settings("data")
class Sampling:
    """How crops are cut, drawn and batched. The fields are the keys of the same names in the ``data`` config."""

    crop_points: Count
    batch_points: Count
    crop_shape: Literal["column", "sphere"] = "column"
    crop_balance: Fraction = 0.0
    crop_classes: Names | None = None
    scenes_per_step: Count | None = None
    draw: Literal["by_size", "uniform"] = "by_size"
    passes: Count = 1

    def balanced_classes(self, classes: ClassMap) -> list[int]:
        """The indices of ``crop_classes``, which by default are all classes."""
        names = classes.names if self.crop_classes is None else self.crop_classes
        known = set(names) <= set(classes.names)
        require(known, f"data.crop_classes must list some of {', '.join(classes.names)}, not {list(names)}.")
        return [classes.names.index(name) for name in names]


class TrainingSet:
    """A map-style data set whose keys come from its ``plan``. It is picklable, for loader workers."""

    def __init__(
        self,
        scenes: Sequence[PreparedScene],
        classes: ClassMap,
        preprocessing: Preprocessing,
        sampling: Sampling,
        augmentations: Augmentations,
        seed: int,
    ) -> None:
        self._scenes, self._preprocessing, self._sampling = list(scenes), preprocessing, sampling
        self._augmentations, self._seed, self._classes = augmentations, seed, classes
        self._crop_classes = sampling.balanced_classes(classes)
        crop_points = min(sampling.crop_points, sampling.batch_points)
        voxels = np.array([scene.voxels for scene in scenes])
        self._size_bounds = np.full(len(scenes), crop_points)
        if not augmentations.adds_points:
            unaugmented = np.minimum([scene.survey.points for scene in scenes], _VOXEL_GROWTH * voxels)
            self._size_bounds = np.minimum(crop_points, unaugmented)
        crops = np.rint(voxels / crop_points).astype(np.int64).clip(min=1) if sampling.draw == "by_size" else 1
        self._scene_of_sample = np.repeat(np.arange(len(scenes)), crops * sampling.passes)

    def __len__(self) -> int:
        """The number of samples in an epoch."""
        return len(self._scene_of_sample)

    def __getitem__(self, key: SampleKey) -> Sample:
        epoch, number, index = key
        rng = np.random.default_rng([self._seed, _SAMPLE_STREAM, epoch, number])
        points, centre = self._surroundings(index, rng)
        points = self._augmentations(points, centre, rng, self._draw)
        anchor, _ = points.bounds()
        points = self._preprocessing.add_heights(points, anchor)
        rows, _ = self._preprocessing.sample_voxels(points, anchor, rng)
        rows = rows[self._crop(points.xyz.take(rows, axis=0), np.zeros(3), index)]
        sample = self._preprocessing.to_sample(points.take(rows), self._scenes[index].name, anchor)
        if self._classes.groups and sample.labels is not None:
            sample.candidates, sample.labels = self._classes.candidates(sample.labels), sample.labels.clip(min=IGNORED)
        return sample

    def plan(self, world_size: int = 1, accumulate: int = 1) -> BatchPlan:
        """Returns the batches of every epoch for this many ranks, which accumulate this many batches per step."""
        budget, scenes_per_step = self._sampling.batch_points, self._sampling.scenes_per_step
        return BatchPlan(
            self._scene_of_sample, self._size_bounds, budget, self._seed, world_size, accumulate, scenes_per_step
        )

    @cached_property
    def statistics(self) -> dict[str, Any]:
        """Plain figures for the checkpoint, with lengths in the data's units and z up.

        ``spacing``, ``extent`` [3] and ``crop_extent`` [3] are medians over scenes and unaugmented crops;
        ``crop_points`` is the most voxels in a sample, and ``label_counts`` the points of each class.
        """
        surveys = [scene.survey for scene in self._scenes]
        spacings, rng = [scene.spacing for scene in self._scenes], np.random.default_rng(0)
        crops = [self._plain_crop(index, rng) for index in rng.choice(self._scene_of_sample, _MEASURED_CROPS)]
        return {
            "spacing": float(np.median(spacings)),
            "spacing_range": [min(spacings), max(spacings)],
            "extent": np.median([survey.extent for survey in surveys], axis=0).tolist(),
            "crop_extent": np.median([np.ptp(crop, axis=0) for crop in crops], axis=0).tolist(),
            "crop_points": int(self._size_bounds.max()),
            "label_counts": np.sum([survey.label_counts for survey in surveys], axis=0).tolist(),
        }

    def _surroundings(self, index: int, rng: np.random.Generator) -> tuple[Points, np.ndarray]:
        """Picks a crop's centre and reads enough around it for the crop and its height features."""
        scene, size = self._scenes[index], self._size_bounds[index]
        centre = scene.random_point(rng, self._crop_classes if rng.random() < self._sampling.crop_balance else ())
        with_halo = scene.radius_holding(centre, _SLACK_WITHIN_HALO * size) + self._preprocessing.halo
        return scene.around(centre, scene.radius_holding(centre, _SLACK * size), with_halo), centre

    def _draw(self, rng: np.random.Generator) -> Points:
        """Returns the surroundings of a random point of a random scene, for augmentations that combine scenes."""
        return self._surroundings(rng.choice(self._scene_of_sample), rng)[0]

    def _crop(self, xyz: np.ndarray, centre: np.ndarray, index: int) -> np.ndarray:
        return nearest_rows(xyz, centre, self._size_bounds[index], column=self._sampling.crop_shape == "column")

    def _plain_crop(self, index: int, rng: np.random.Generator) -> np.ndarray:
        points, centre = self._surroundings(index, rng)
        xyz = points.xyz[self._preprocessing.sample_voxels(points, centre)[0]]
        return xyz[self._crop(xyz, centre, index)]
