# A narrow `small` for airborne lidar.
defaults:
  - small
  - _self_

channels: [32, 48, 64, 96]
depths: [1, 2, 2, 2]
heads: [2, 3, 4, 6]
norm: layer  # a step holds one crop
point_mlp: 64
drop_path: 0.0
