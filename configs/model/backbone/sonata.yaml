# The encoder of Sonata, whose wiring Concerto shares.
defaults:
  - ptv3
  - _self_

variant: sonata
channels: [48, 96, 192, 384, 512]
depths: [3, 3, 3, 12, 3]
heads: [3, 6, 12, 24, 32]
decoder_channels: null
decoder_depths: null
decoder_heads: null
