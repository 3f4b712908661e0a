"""Layers that the compiled library computes in one pass."""
