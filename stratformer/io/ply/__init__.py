"""PLY: ASCII and both byte orders."""
