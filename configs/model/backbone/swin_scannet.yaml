# The published plain-window (Swin) variant for ScanNet.
defaults:
  - scannet
  - _self_

sparse_key_scale: 0
