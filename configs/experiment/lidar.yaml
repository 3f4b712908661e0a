# @package _global_
# Airborne lidar in metres with ASPRS class codes, such as the French Lidar HD survey. Trains on a laptop's CPU.
defaults:
  - override /data: folder
  - override /model: semantic
  - override /model/backbone: lidar

data:
  label_field: classification
  classes:
    - {name: other, codes: 1}
    - {name: ground, codes: 2}
    - {name: vegetation, codes: [3, 4, 5], output: 5}
    - {name: building, codes: 6}
  # The other ASPRS codes (never classified, noise, water, wires, bridges, ...), and Lidar HD's own from 64.
  ignore: [0, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 64, 65, 66, 67]
  unit: m
  voxel_size: 0.35
  # No intensity or colour: they differ between sensors, or are missing.
  features: [returns, "height:1.5", "height:10", "relief:1", "relief:4", "relief:12", "shape:10", "shape:32"]
  crop_points: 5000
  crop_balance: 0.3
  # Other sites are sparser and steeper, and have lower or taller buildings.
  augment:
    thin: {probability: 0.6, keep: [0.2, 1.0]}
    stretch: {factor: [0.7, 1.4]}
    scale: {factor: [0.8, 1.2]}
    terrain: {probability: 0.6, degrees: 35, fold_degrees: 35, wavelength: [8, 100]}
    tilt: {probability: 0.3, degrees: 10}

loss:
  class_weights: [1.5, 1, 1, 1]
  lovasz_weight: 0.7

optimizer:
  lr: 0.004
  weight_decay: 0.05

tiling:
  max_points: 100000
  overlap: 0.05

trainer:
  max_steps: 7000
