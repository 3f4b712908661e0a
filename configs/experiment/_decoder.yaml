# @package _global_
# What the query decoder's recipes share: the optimiser and schedule of Mask3D (Schult et al., ICRA 2023).
data:
  instance_field: instance
  augment:
    flip: {}
    elastic: {probability: 0.95}
    colour_jitter: {}
    colour_drop: null

optimizer:
  lr: 0.0001
  weight_decay: 0.01

schedule:
  warmup: 0.3

validation:
  every_epochs: 50
  max_points: null

checkpoint_every_steps: 500
