# @package _global_
# Instances on S3DIS: Mask3D's decoder on the Stratified Transformer. All 13 classes have instances.
defaults:
  - _decoder
  - override /data: s3dis
  - override /model: mask3d
  - override /model/backbone: s3dis

data:
  scenes_per_step: 4
  passes: 1

instances:
  max_masks: null
  split_distance: 0.6

trainer:
  max_epochs: 1001

validation:
  report: last  # the held-out area is the test set, so it must not choose the checkpoint
