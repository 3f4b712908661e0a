# The published plain-window (Swin) variant for S3DIS.
defaults:
  - s3dis
  - _self_

sparse_key_scale: 0
