"""Scores of models and of labelled files."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stratformer.evaluation.checkpoints import compare, evaluate
    from stratformer.evaluation.labelled_files import score

__all__ = ["compare", "evaluate", "score"]


def __getattr__(name: str) -> Any:
    # Imported on demand, so that a command that only prints a table does not load the metrics.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(
        importlib.import_module(f"{__name__}.{'labelled_files' if name == 'score' else 'checkpoints'}"), name
    )
