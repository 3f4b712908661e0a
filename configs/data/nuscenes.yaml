# nuScenes lidarseg, with the input of Point Transformer V3. See docs/benchmarks.md.
defaults:
  - _benchmark
  - _self_

dataset:
  kind: nuscenes
  version: trainval  # or mini

voxel_size: 0.05
features: [{kind: xyz, origin: file}, "intensity:255"]
crop_points: 120000  # a whole sweep
batch_points: 250000

augment:
  scale: {factor: [0.9, 1.1]}
  flip: {}
  jitter: {sigma: 0.005, clip: 0.02}
