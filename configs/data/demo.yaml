# Generated rooms: floor and wall (stuff); table, crate and ball (things). With `root`, files of the same kind.
defaults:
  - folder
  - _self_

dataset:
  kind: demo
  train_rooms: 32  # rooms to train on
  held_out_rooms: 4  # rooms in val, and again in test
  density: 600  # points per square metre
instance_field: instance
voxel_size: 0.1
features: [colour, "height:1.0"]
crop_points: 4000
