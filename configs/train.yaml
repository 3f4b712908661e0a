defaults:
  - _self_
  - data: folder
  - model: semantic
  - trainer: cpu
  - logger: wandb
  - callbacks: default
  - experiment: null

run_dir: null  # null: a new folder under runs/, named after the experiment
seed: 0
resume: false  # continue the run in run_dir
init_from: null  # a checkpoint to fine-tune
checkpoint_every_steps: null  # last.ckpt is also written at each validation and on SIGTERM
compile: false
threads: null  # per rank; null: the rank's share of the cores

module:
  _target_: stratformer.training.SegmentationModule

loader:
  _target_: stratformer.training.PointDataModule
  workers: null  # per rank; null: chosen from the cores and the device
  start_method: null  # fork, forkserver or spawn; null: the system's default

optimizer:  # AdamW
  lr: 0.004  # the peak rate
  block_lr_scale: 1.0  # factor on the rate inside the backbone's attention blocks
  weight_decay: 0.01
  decay_all: false  # also decay biases, norms and position tables
  betas: [0.9, 0.999]

schedule:
  name: one_cycle  # one_cycle, cosine or step
  warmup: 0.1  # a fraction of the run if below 1, otherwise steps
  milestones: [0.6, 0.8]  # step: the fractions of the run at which the rate falls
  gamma: 0.1  # step: the factor by which it falls

loss:
  _target_: stratformer.losses.SemanticLoss
  class_weights: null  # one per class, or {name: weight} with 1 for the others
  label_smoothing: 0.0
  lovasz_weight: 0.0

validation:
  every_steps: null  # with every_epochs null too: up to 5 times a run, at least 100 steps apart
  every_epochs: null
  monitor: miou  # the score that picks best.ckpt
  report: best  # best or last: the checkpoint that metrics.json describes
  max_points: 5000000  # a larger split is validated on a fixed sample of this size; null: all of it

# Stored in the checkpoint as the defaults of `evaluate` and `predict`. Validation uses them too, in a single pass.
tiling:
  max_points: ${data.crop_points}  # voxels in a tile
  overlap: 0.15
evaluation:
  protocol: single  # single, tta or voting
  min_instance_points: 100  # smaller objects do not count toward AP
