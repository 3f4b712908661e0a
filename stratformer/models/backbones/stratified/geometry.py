"""The levels of the Stratified Transformer."""

from stratformer.geometry.builder import GeometryBuilder

__all__ = ["GeometryBuilder"]
