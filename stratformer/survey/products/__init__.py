"""What a client orders besides labelled points: terrain, surface and canopy rasters, heights, and a table of objects."""

from stratformer.survey.products.order import Products

__all__ = ["Products"]
