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

config_version: 2  # the layout of these settings; leave it as it is
run_dir: null  # null: a new folder under runs/, named after the experiment
seed: 0  # fixes weights, data order, crops and dropout
resume: false  # continue the run in run_dir
init_from: null  # a checkpoint to fine-tune
allow_import: false  # import the classes that init_from names and this config does not
checkpoint_every_steps: null  # last.ckpt is also written at each validation and on SIGTERM
checkpoint_every_minutes: 5  # the same, by the clock
compile: false  # use torch.compile; a CPU needs a C++ compiler for it
threads: null  # per rank; null: OMP_NUM_THREADS, or the rank's share of the cores that the workers leave

module:
  _target_: stratformer.training.SegmentationModule  # or a subclass of it

loader:
  _target_: stratformer.training.PointDataModule  # or a subclass of it
  workers: null  # per rank; null: one per four cores, or beside a GPU all but one, and at most 8
  start_method: null  # fork, forkserver or spawn; null: the system's default

optimizer:  # with the settings of the group's file, such as betas
  _target_: null  # a torch optimiser of your own
  lr: 0.004  # the peak rate
  block_lr_scale: 1.0  # factor on the rate inside the backbone's blocks
  weight_decay: 0.01  # of all weights but those below
  decay_all: false  # also decay biases, norms and position tables

schedule:
  _target_: null  # a torch scheduler of your own

finetuning:  # when init_from gives every weight. Each gives way to an optimizer.lr or schedule.warmup of your own.
  lr_scale: 0.1  # factor on optimizer.lr
  warmup: 0.3  # replaces schedule.warmup

loss:
  _target_: stratformer.losses.SemanticLoss  # or a loss of your own
  class_weights: null  # one per class, or {name: weight} with 1 for the others
  label_smoothing: 0.0  # of the cross-entropy
  lovasz_weight: 0.0  # the weight of a Lovasz term, which is a mean over scenes

validation:
  every_steps: null  # with every_epochs null too: up to 5 times a run, at least 100 steps apart
  every_epochs: null  # the same, in epochs
  monitor: miou  # the score that picks best.ckpt; model=panoptic sets pq
  report: null  # best, or last, which writes no best.ckpt; null: last if the val split is a benchmark's test set
  max_points: 5000000  # a larger split is validated on a fixed sample of this size; null: all of it

# Stored in the checkpoint as the defaults of `evaluate` and `predict`. Validation uses them too, in a single pass.
tiling:
  max_points: ${data.crop_points}  # voxels in a tile
  overlap: 0.15  # a tile's margin on each side, as a fraction of its width
evaluation:
  protocol: single  # single, tta or voting
  min_instance_points: 100  # smaller objects do not count toward AP
  metrics: {}  # your own, as NAME: {_target_: ...}
