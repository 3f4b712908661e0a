# ScanNet v2 in any of its layouts, prepared as for the Stratified Transformer. See docs/benchmarks.md.
defaults:
  - _benchmark
  - _self_

dataset:
  kind: scannet
  num_classes: 20  # or 200, as data=scannet200 sets
  axis_align: false  # apply each raw scan's axisAlignment

voxel_size: 0.02
features: [signed_colour, xyz]
crop_points: 120000
batch_points: 250000
passes: 6

augment:
  colour_drop: {probability: 0.2, grey: 0.5}  # zero in -1..1
