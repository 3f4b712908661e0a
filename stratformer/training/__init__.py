"""Training with Lightning. `stratformer train` is the entry point; configs name these classes as `_target_`."""

from stratformer.training.datamodule import PointDataModule
from stratformer.training.module import SegmentationModule

__all__ = ["PointDataModule", "SegmentationModule"]
