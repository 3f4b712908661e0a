"""Training with Lightning, configured by Hydra."""

from typing import TYPE_CHECKING

from stratformer._lazy import lazy_names

if TYPE_CHECKING:
    from stratformer.training.datamodule import PointDataModule
    from stratformer.training.module import SegmentationModule
    from stratformer.training.run.fit import train

__all__ = ["PointDataModule", "SegmentationModule", "train"]

# Composing a config needs neither torch nor Lightning.
__getattr__ = lazy_names(__name__, PointDataModule="datamodule", SegmentationModule="module", train="run.fit")
