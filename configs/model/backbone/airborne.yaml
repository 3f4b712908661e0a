# For speed on a CPU: convolutions at the finest level, where the terrain feature has done much of the work.
defaults:
  - lidar
  - _self_

depths: [1, 2, 2, 1]
level0_attention: false
