"""Attention layers and blocks. They need only torch and NumPy."""

from stratformer.layers.attention import Attention
from stratformer.layers.block import WindowBlock
from stratformer.layers.convolution import SparseConv
from stratformer.layers.lsh import LSHSelfAttention
from stratformer.layers.window_attention import PositionBins, WindowAttention

__all__ = ["Attention", "LSHSelfAttention", "PositionBins", "SparseConv", "WindowAttention", "WindowBlock"]
