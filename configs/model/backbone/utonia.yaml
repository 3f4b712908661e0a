# The encoder of Utonia: Sonata's wiring with rotary positions.
defaults:
  - sonata
  - _self_

variant: utonia
channels: [54, 108, 216, 432, 576]
rope_voxel: 0.01  # the length of a voxel for the rotary positions, whatever the data's unit
