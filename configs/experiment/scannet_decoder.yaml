# @package _global_
# Instances on ScanNet v2: Mask3D's decoder on the Stratified Transformer. Wall and floor have no instances.
# With the raw release, data.superpoint_field=superpoint model.decoder.superpoints=mean pools over its segments.
defaults:
  - _decoder
  - override /data: scannet
  - override /model: mask3d
  - override /model/backbone: scannet

data:
  crop_points: 250000  # most scans whole, so that objects are not cut
  scenes_per_step: 4  # Mask3D's 5 cannot be shared among 2 or 4 devices
  passes: 1

instances:
  max_masks: 500
  split_distance: 0.95

trainer:
  max_epochs: 601
