# Three levels of `small`, for the generated rooms.
defaults:
  - small
  - _self_

channels: [32, 48, 64]
depths: [1, 2, 1]
heads: [2, 3, 4]
