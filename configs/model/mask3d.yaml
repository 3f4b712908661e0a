# @package _global_
# The decoder, loss and inference of Mask3D (Schult et al., 2023) on our backbone. It needs far more data than
# `panoptic`. The original also caps keys in training: max_keys: [200, 800, 3200, 12800] for five levels.
defaults:
  - panoptic
  - _self_

model:
  decoder:
    num_queries: 100
    queries: points
    seed_features: false
    centre_votes: false
    iou_scores: false
    width: 128
    heads: 8
    feedforward: 1024
    rounds: 3
    position_voxels: null

instance_loss:
  assignment: hungarian
  reduction: mask3d

instances:
  duplicate_iou: null

data:
  augment:
    paste: null

validation:
  monitor: ap
