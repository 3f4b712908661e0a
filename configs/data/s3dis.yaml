# S3DIS in any of its layouts, prepared as for the Stratified Transformer. See docs/benchmarks.md.
defaults:
  - _benchmark
  - _self_

dataset:
  kind: s3dis
  test_area: 5  # the area that is held out; it is both val and test

voxel_size: 0.04
features: [colour, xyz]
crop_points: 80000
batch_points: 140000
passes: 30

augment:
  jitter: {sigma: 0.005, clip: 0.02}
  colour_drop: {probability: 0.2, grey: 0.0}
