# ScanNet++ with the 100 classes of its benchmark. See docs/benchmarks.md.
defaults:
  - _benchmark
  - _self_

dataset:
  kind: scannetpp

voxel_size: 0.02
features: [colour, surface_normals]
crop_points: 204800
batch_points: 250000
draw: by_size
