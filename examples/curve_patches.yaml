# @package _global_
# The demo, with the pattern and the attention of curve_patches.py.
defaults:
  - demo
  - _self_

model:
  backbone:
    pattern:
      _target_: examples.curve_patches.CurvePatches
      patch_size: 32
    attention:
      _target_: examples.curve_patches.PairBiasAttention
