# A Point Transformer V3 that trains in minutes on a CPU.
defaults:
  - ptv3
  - _self_

channels: [32, 48, 64, 96]
depths: [0, 1, 2, 2]  # a block on the finest level would cost a third more; the stem convolves there
heads: [2, 3, 4, 6]
decoder_channels: [32, 48, 64]
decoder_depths: [0, 1, 0]
decoder_heads: [2, 3, 4]
patch_size: 128
norm: layer  # a step holds one crop
drop_path: 0.0
