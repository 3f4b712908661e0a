# @package _global_
# What the published recipes of the Stratified Transformer share (Lai et al., CVPR 2022).
defaults:
  - override /schedule: step

optimizer:
  lr: 0.006
  block_lr_scale: 0.1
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
