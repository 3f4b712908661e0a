# The same scans with 200 classes: add data=scannet200 to a ScanNet recipe.
defaults:
  - scannet
  - _self_

dataset:
  num_classes: 200
