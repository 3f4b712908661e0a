"""What a client orders besides labels: rasters of terrain and canopy, heights, and a table of objects."""

from stratformer.survey.products.order import Products

__all__ = ["Products"]
