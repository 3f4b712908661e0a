"""Training with Lightning, configured by Hydra."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stratformer.training.datamodule import PointDataModule
    from stratformer.training.module import SegmentationModule
    from stratformer.training.run.fit import train

__all__ = ["PointDataModule", "SegmentationModule", "train"]

_HOMES = {"PointDataModule": "datamodule", "SegmentationModule": "module", "train": "run.fit"}


def __getattr__(name: str) -> Any:
    # Imported on demand, so that composing a config needs neither torch nor Lightning.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
