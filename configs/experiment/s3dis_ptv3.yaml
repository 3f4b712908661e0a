# @package _global_
# Point Transformer V3 on S3DIS: 3,000 passes over the rooms.
defaults:
  - _serialized
  - override /data: s3dis
  - override /model/backbone: ptv3

data:
  crop_points: 204800
  passes: 30
  augment:
    crop: {share: 0.6}

validation:
  report: last  # the held-out area is the test set, so it must not choose the checkpoint
