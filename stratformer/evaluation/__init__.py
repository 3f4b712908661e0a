"""Scores of models and of labelled files."""

from typing import TYPE_CHECKING

from stratformer._lazy import lazy_names

if TYPE_CHECKING:
    from stratformer.evaluation.checkpoints import compare, evaluate
    from stratformer.evaluation.labelled_files import score

__all__ = ["compare", "evaluate", "score"]

# A command that only prints a table does not load the metrics.
__getattr__ = lazy_names(__name__, compare="checkpoints", evaluate="checkpoints", score="labelled_files")
