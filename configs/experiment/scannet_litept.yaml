# @package _global_
# LitePT-S on ScanNet v2: 1,200 passes over the scans.
defaults:
  - scannet_ptv3
  - override /model/backbone: litept

data:
  passes: 12

trainer:
  gradient_clip_val: 1.0
