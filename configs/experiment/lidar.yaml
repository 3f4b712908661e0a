# @package _global_
# Airborne lidar in metres with ASPRS class codes, such as the French Lidar HD survey. Trains on a laptop's CPU.
defaults:
  - override /data: folder
  - override /model: semantic

data:
  label_field: classification
  classes:
    - {name: other, codes: 1}
    - {name: ground, codes: 2}
    - {name: vegetation, codes: [3, 4, 5], output: 5}
    - {name: building, codes: 6}
  # Never classified, noise, water and bridges; Lidar HD's masts and wires, artefacts, virtual points and unsure buildings.
  ignore: [0, 7, 9, 17, 18, 64, 65, 66, 67]
  voxel_size: 0.35
  # No intensity or colour: they differ between sensors, or are missing.
  features: [returns, "height:1.5", "relief:1", "relief:4", "relief:12"]
  crop_points: 4000
  batch_points: 8000
  crop_balance: 0.3
  # Other sites are sparser and steeper, and have lower or taller buildings.
  augment:
    thin: {probability: 0.7, keep: [0.2, 1.0]}
    stretch: {factor: [0.6, 1.5]}
    scale: {factor: [0.8, 1.2]}
    terrain: {probability: 0.6, degrees: 35, fold_degrees: 35, wavelength: [12, 100]}
    tilt: {probability: 0.3, degrees: 15}

model:
  backbone:
    channels: [32, 64, 96, 128]
    depths: [2, 2, 2, 2]
    heads: [2, 4, 6, 8]
    level0_attention: false

tiling:
  max_points: 8000

trainer:
  max_steps: 4000
