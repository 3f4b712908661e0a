"""Applies checkpoints to point clouds of any size."""

from stratformer.inference.predictor import FileSummary, Prediction, Predictor

__all__ = ["FileSummary", "Prediction", "Predictor"]
