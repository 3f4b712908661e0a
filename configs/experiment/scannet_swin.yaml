# @package _global_
# The `scannet` recipe with plain shifted windows in place of stratified ones.
defaults:
  - scannet
  - override /model/backbone: swin_scannet
