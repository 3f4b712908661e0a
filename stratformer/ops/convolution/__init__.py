"""Submanifold sparse convolution, with its backends."""
