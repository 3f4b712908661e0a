# LitePT-S: convolutions on the fine levels, and attention with rotary positions on the coarse ones.
defaults:
  - ptv3
  - _self_

variant: litept
channels: [36, 72, 144, 252, 504]
heads: [2, 4, 8, 14, 28]
attention_levels: [3, 4]
decoder_channels: [72, 72, 144, 252]
decoder_depths: [0, 0, 0, 0]
decoder_heads: [4, 4, 8, 14]
