"""Data sets, class maps, input features, augmentation and batch plans."""

from stratformer.data.bucketing import LengthBucketSampler
from stratformer.data.classes import ClassMap
from stratformer.data.preprocessing import Preprocessing

__all__ = ["ClassMap", "LengthBucketSampler", "Preprocessing"]
