defaults:
  - _self_
  - data: folder
  - model: semantic
  - optimizer: adamw
  - schedule: one_cycle
  - trainer: cpu
  - logger: wandb
  - callbacks: default
  - experiment: null

config_version: 2
run_dir: null  # null: a new folder under runs/, named after the experiment
seed: 0
resume: false  # continue the run in run_dir
init_from: null  # a checkpoint to fine-tune
allow_import: false  # import the classes that init_from names and this config does not
checkpoint_every_steps: null  # last.ckpt is also written at each validation and on SIGTERM
checkpoint_every_minutes: 5
compile: false
threads: null  # per rank; null: the rank's share of the cores

module:
  _target_: stratformer.training.SegmentationModule

loader:
  _target_: stratformer.training.PointDataModule
  workers: null  # per rank; null: chosen from the cores and the device
  start_method: null  # fork, forkserver or spawn; null: the system's default

optimizer:  # with the settings of the group's file, such as betas
  _target_: null  # a torch optimiser of your own
  lr: 0.004  # the peak rate
  block_lr_scale: 1.0  # factor on the rate inside the backbone's blocks
  weight_decay: 0.01
  decay_all: false  # also decay biases, norms and position tables

schedule:
  _target_: null  # a torch scheduler of your own

finetuning:  # when init_from gives every weight. Each gives way to an optimizer.lr or schedule.warmup of your own.
  lr_scale: 0.1  # factor on optimizer.lr
  warmup: 0.3

loss:
  _target_: stratformer.losses.SemanticLoss
  class_weights: null  # one per class, or {name: weight} with 1 for the others
  label_smoothing: 0.0
  lovasz_weight: 0.0

validation:
  every_steps: null  # with every_epochs null too: up to 5 times a run, at least 100 steps apart
  every_epochs: null
  monitor: miou  # the score that picks best.ckpt
  report: null  # best, or last, which writes no best.ckpt; null: last if the val split is a benchmark's test set
  max_points: 5000000  # a larger split is validated on a fixed sample of this size; null: all of it

# Stored in the checkpoint as the defaults of `evaluate` and `predict`. Validation uses them too, in a single pass.
tiling:
  max_points: ${data.crop_points}  # voxels in a tile
  overlap: 0.15
evaluation:
  protocol: single  # single, tta or voting
  min_instance_points: 100  # smaller objects do not count toward AP
  metrics: {}  # your own, as NAME: {_target_: ...}
