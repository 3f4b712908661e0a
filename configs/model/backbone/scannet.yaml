# The published Stratified Transformer for ScanNet, at a voxel size of 0.02 m.
defaults:
  - small
  - _self_

channels: [48, 96, 192, 384, 384]
depths: [3, 3, 9, 3, 3]
heads: [3, 6, 12, 24, 24]
window_voxels: 5
bins_per_window: 20
sparse_key_scale: 4
level0_attention: false
drop_path: 0.3
