# A Point Transformer V3 that trains in minutes on a CPU.
defaults:
  - ptv3
  - _self_

channels: [32, 48, 64, 96]
depths: [1, 1, 2, 2]
heads: [2, 3, 4, 6]
decoder_channels: [32, 48, 64]
decoder_depths: [1, 1, 1]
decoder_heads: [2, 3, 4]
patch_size: 128
norm: layer  # a step holds one crop
drop_path: 0.0
