# @package _global_
# The Stratified Transformer on S3DIS, with its authors' settings.
defaults:
  - _stratified
  - override /data: s3dis
  - override /model/backbone: s3dis

optimizer:
  weight_decay: 0.01

schedule:
  warmup: 0

validation:
  report: last  # the held-out area is the test set, so it must not choose the checkpoint
