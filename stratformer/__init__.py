"""Point-cloud transformers on compiled, padding-free sparse attention."""

from typing import TYPE_CHECKING

from stratformer._lazy import lazy_names

if TYPE_CHECKING:
    from stratformer.checkpoint.format import load_model
    from stratformer.inference import Predictor
    from stratformer.structures.batch import PointBatch
    from stratformer.structures.cloud import PointCloud

__version__ = "0.2.0"
__all__ = ["PointBatch", "PointCloud", "Predictor", "load_model"]

# Commands and readers that need no torch start at once.
__getattr__ = lazy_names(
    __name__,
    PointBatch="structures.batch",
    PointCloud="structures.cloud",
    Predictor="inference",
    load_model="checkpoint.format",
)
