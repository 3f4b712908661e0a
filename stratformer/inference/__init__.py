"""Applies checkpoints to point clouds of any size."""

from stratformer.checkpoint.settings import InstanceSettings
from stratformer.inference.instances.extraction import SceneInstances, extract_instances
from stratformer.inference.predictor import Predictor
from stratformer.inference.results import FileSummary, Prediction

__all__ = ["FileSummary", "InstanceSettings", "Prediction", "Predictor", "SceneInstances", "extract_instances"]
