# The published Stratified Transformer for S3DIS, at a voxel size of 0.04 m.
defaults:
  - small
  - _self_

channels: [48, 96, 192, 384]
depths: [2, 2, 6, 2]
heads: [3, 6, 12, 24]
window_voxels: 4
bins_per_window: 16
sparse_key_scale: 8
level0_attention: true
drop_path: 0.3
