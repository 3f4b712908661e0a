# Any other data set that Pointcept has prepared. Set classes, voxel_size and features. See docs/benchmarks.md.
defaults:
  - folder
  - _self_

dataset:
  kind: pointcept
  splits: null  # instead of train/, val/ and test/: {train: [folders or JSON lists below root], val: [...]}
  labels: segment  # the label file of a scene, without .npy

ignore: [-1]
