# @package _global_
# Point Transformer V3 on ScanNet v2: 800 passes over the scans.
defaults:
  - _serialized
  - override /data: scannet
  - override /model/backbone: ptv3

data:
  crop_points: 102400
  passes: 8
  augment:
    elastic: {probability: 0.95}
