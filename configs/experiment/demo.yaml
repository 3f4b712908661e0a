# @package _global_
# A small panoptic model on generated rooms. It needs no data.
defaults:
  - override /data: demo
  - override /model: panoptic
  - override /model/backbone: demo

data:
  voxel_size: 0.06
  crop_points: 8000

trainer:
  max_steps: 150
