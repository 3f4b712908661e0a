# @package _global_
# Boxes and cylinders on a table, seen by one depth camera (the modified Object Segmentation Database).
defaults:
  - override /data: folder
  - override /model: panoptic
  - override /model/backbone: tabletop

data:
  classes: [{name: table, codes: 0}, {name: object, codes: 1, thing: true}]
  ignore: [-1]
  label_field: semantic
  instance_field: instance
  up_axis: -z  # toward the camera, so that normals face it
  voxel_size: 0.012
  features: [signed_colour, normals]
  crop_points: 3000
  crop_balance: 0.95
  crop_classes: [object]
  draw: uniform
  passes: 20
  augment:
    paste:
      count: [0, 11]
      up: plane
      single_view: true
      touching: 0.5
      stacked: 0.2
      leaning: 0.2
      spin: 30
      scale: [0.75, 1.15]
      stretch: 0.2
      recolour: 0.7
    flip: {x: 0.5, y: 0}
    rotate: {degrees: 15}
    tilt: {degrees: 12}
    scale: {factor: [0.9, 1.1]}
    colour_jitter: {}

instances:
  min_object_voxels: 25

optimizer:
  lr: 0.003

trainer:
  max_steps: 7000
  gradient_clip_val: 10.0

# The val scenes hold two or three objects, which an early model finds as well as the final one. Their score
# cannot choose a checkpoint for cluttered scenes, so the only validation is that of the last step.
validation:
  every_steps: ${trainer.max_steps}
checkpoint_every_steps: 500

tiling:
  max_points: 30000  # a whole scene
  overlap: 0.3  # where a larger scene is cut, each tile should see the objects at its seams whole
