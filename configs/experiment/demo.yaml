# @package _global_
# A small panoptic model on generated rooms. It needs no data.
defaults:
  - override /data: demo
  - override /model: panoptic

data:
  voxel_size: 0.06
  crop_points: 8000

model:
  backbone:
    channels: [32, 48, 64]
    depths: [1, 2, 1]
    heads: [2, 3, 4]

trainer:
  max_steps: 150
