# What the benchmarks share. See docs/data.md.
root: null
cache_dir: null

classes: null  # the benchmark's own
label_field: label
instance_field: null
superpoint_field: null
up_axis: z

crop_shape: sphere
crop_balance: 0.0
crop_classes: null
scenes_per_step: 8
draw: uniform

augment:  # null switches one off, and {} on
  rotate: {degrees: 180}
  scale: {factor: [0.8, 1.2]}
  flip: null
  mix: null
  elastic: null
  jitter: null
  colour_jitter: null
