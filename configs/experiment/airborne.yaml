# @package _global_
# The shipped `airborne` model: any airborne scan, on top of a learned terrain. Add init_from=airborne to fine-tune it.
defaults:
  - override /data: folder
  - override /model: semantic
  - override /model/backbone: airborne

data:
  label_field: classification
  classes:
    - {name: other, codes: 1}
    - {name: ground, codes: 2}
    - {name: vegetation, codes: [3, 4, 5], output: 5}
    - {name: building, codes: 6}
    - {name: noise, codes: 7}
  # The other ASPRS codes (never classified, water, wires, bridges, ...), and Lidar HD's own from 64.
  ignore: [0, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 64, 65, 66, 67]
  unit: m
  voxel_size: 0.75  # the terrain feature parts a voxel's points by their height
  voxel_point: central
  features: [terrain, {kind: returns, optional: true}, patch, "shape:6", "shape:24"]
  crop_points: 3000
  batch_points: 6000
  crop_balance: 0.3
  crop_classes: [other, vegetation, building]

loss:
  class_weights: {other: 1.5}
  lovasz_weight: 0.5

optimizer:
  lr: 0.005
  weight_decay: 0.05

tiling:
  max_points: 60000
  overlap: 0.04

trainer:
  max_steps: 5000
