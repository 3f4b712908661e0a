"""Many files at once: jobs, their records, and the products made of their labels."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stratformer.survey.batch import predict_files
    from stratformer.survey.status import read_status

__all__ = ["predict_files", "read_status"]

_HOMES = {"predict_files": "batch", "read_status": "status"}


def __getattr__(name: str) -> Any:
    # Imported on demand, so that reading records loads no model code.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
