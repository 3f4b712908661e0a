# @package _global_
# The Stratified Transformer on ScanNet v2, with its authors' settings.
defaults:
  - _stratified
  - override /data: scannet
  - override /model/backbone: scannet

optimizer:
  weight_decay: 0.05

schedule:
  warmup: 3000
