"""Attention windows, which depend on coordinates alone and are built before the network runs."""

from stratformer.geometry.windows import LevelPoints
from stratformer.structures.hierarchy import Windows

__all__ = ["LevelPoints", "Windows"]
