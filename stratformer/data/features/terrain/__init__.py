"""The `terrain` feature: each point's height above a learned terrain, for airborne scans in metres."""

from stratformer.data.features.terrain.feature import Terrain

__all__ = ["Terrain"]
