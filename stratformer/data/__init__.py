"""Data sets, class maps, input features, augmentation and batch plans."""

from stratformer.data.classes import ClassMap
from stratformer.data.features.base import Feature
from stratformer.data.points import Points
from stratformer.data.preprocessing import Preprocessing
from stratformer.data.sampling.bucketing import LengthBucketSampler
from stratformer.data.sources.scenes import Scene, SceneDataset

__all__ = ["ClassMap", "Feature", "LengthBucketSampler", "Points", "Preprocessing", "Scene", "SceneDataset"]
