# For speed on a CPU: convolutions at the finest level, where the terrain feature has done much of the work.
defaults:
  - lidar
  - _self_

channels: [32, 64, 96, 128]
heads: [2, 4, 6, 8]
window_voxels: 7  # so that a window of a sparse scan holds more than a few points
bins_per_window: 12
level0_attention: false
