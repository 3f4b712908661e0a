# `small` with wider windows, for objects seen by a depth camera.
defaults:
  - small
  - _self_

depths: [1, 2, 2, 2]
window_voxels: 6
norm: layer  # a step holds one crop
point_mlp: 64
drop_path: 0.0
