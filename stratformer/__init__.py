"""Point-cloud transformers on compiled, padding-free sparse attention."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stratformer.structures.batch import PointBatch

__version__ = "0.1.0"
__all__ = ["PointBatch"]


def __getattr__(name: str) -> Any:
    # Imported on demand, so that commands and readers that need no torch start at once.
    if name == "PointBatch":
        from stratformer.structures.batch import PointBatch

        return PointBatch
    raise AttributeError(f"module 'stratformer' has no attribute {name!r}")
