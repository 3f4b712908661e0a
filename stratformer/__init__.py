"""Point-cloud transformers on compiled, padding-free sparse attention."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stratformer.checkpoint.format import load_model
    from stratformer.inference import Predictor
    from stratformer.structures.batch import PointBatch
    from stratformer.structures.cloud import PointCloud

__version__ = "0.2.0"
__all__ = ["PointBatch", "PointCloud", "Predictor", "load_model"]

_HOMES = {
    "PointBatch": "structures.batch",
    "PointCloud": "structures.cloud",
    "Predictor": "inference",
    "load_model": "checkpoint.format",
}


def __getattr__(name: str) -> Any:
    # Imported on demand, so that commands and readers that need no torch start at once.
    if name not in _HOMES:
        raise AttributeError(f"module 'stratformer' has no attribute {name!r}")
    return getattr(importlib.import_module(f"stratformer.{_HOMES[name]}"), name)
