"""Levels, neighbours and attention windows: all that depends on coordinates alone, built before the network runs."""

from stratformer.geometry.windows import LevelPoints
from stratformer.structures.hierarchy import Windows

__all__ = ["LevelPoints", "Windows"]
