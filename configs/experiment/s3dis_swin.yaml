# @package _global_
# The `s3dis` recipe with plain shifted windows in place of stratified ones.
defaults:
  - s3dis
  - override /model/backbone: swin_s3dis
