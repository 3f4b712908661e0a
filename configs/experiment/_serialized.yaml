# @package _global_
# What the published recipes of Point Transformer V3 and LitePT share. The authors merge two crops into one scene;
# `mix` crops after merging.
defaults:
  - override /schedule: ptv3

data:
  voxel_size: 0.02
  features: [colour, surface_normals]
  scenes_per_step: 12
  batch_points: 310000
  augment:
    mix: {probability: 0.8}
    thin: {probability: 0.2, keep: [0.8, 0.8]}
    rotate: {probability: 0.5, degrees: 180}
    tilt: {probability: 0.75, degrees: 2.8}
    scale: {factor: [0.9, 1.1]}
    flip: {x: 0.5, y: 0.5}
    jitter: {sigma: 0.005, clip: 0.02}
    auto_contrast: {probability: 0.2}
    colour_jitter: {probability: 0.95, brightness: 0, contrast: 0, shift: 0.05, noise: 0.05}
    colour_drop: null

loss:
  lovasz_weight: 1.0

optimizer:
  lr: 0.006
  block_lr_scale: 0.1
  weight_decay: 0.05
  decay_all: true

trainer:
  max_epochs: 100
  gradient_clip_val: null

validation:
  every_epochs: 5
  max_points: null

checkpoint_every_steps: 500

evaluation:
  protocol: voting
