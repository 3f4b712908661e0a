"""Data sets, class maps, input features, augmentation and batch plans."""

from stratformer.data.classes import ClassMap
from stratformer.data.preprocessing import Preprocessing
from stratformer.data.sampling.bucketing import LengthBucketSampler

__all__ = ["ClassMap", "LengthBucketSampler", "Preprocessing"]
