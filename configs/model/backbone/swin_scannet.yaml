# The published plain-window (Swin) variant for ScanNet.
defaults:
  - scannet

sparse_key_scale: 0
