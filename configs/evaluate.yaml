# A null means: as stored in the checkpoint.
checkpoint: null  # required; give it several times, or as a pattern, to compare checkpoints
split: null  # val; or all, every scan below data.root, if that is a folder of new scans without splits
run_dir: null  # a new folder under runs/
overwrite: false  # replace results that are in run_dir
pool: false  # the checkpoints are folds: score each on its own scenes, then all scenes together
submission: false  # write the submission files of ScanNet or SemanticKITTI
trained_scans: refuse  # scenes that were trained on: refuse, skip, or score and say so
checked: false  # people have checked a classification that `predict` wrote, so it is the truth now
allow_import: false  # import your own classes that the checkpoint names
monitor: null  # the score that a sweeper gets; null: object_f1, or else miou

data:
  root: null  # the folder of scans; the demo needs none
  dataset: {}  # changes to its options, such as +data.dataset.test_area=1; +data.dataset.splits=null uses split folders
  label_field: null  # the field with the true codes
  instance_field: null  # false: the files have none, so give semantic scores only
  classes: null  # the model's classes with the codes of these files, or coarser classes
  ignore: null  # codes that are not scored
  recode: null  # other meanings of codes, as in training
  up_axis: null  # the axis that points up in these files
  unit: null  # of the training data, such as ft, if the checkpoint does not know it
  scale: null  # multiplies coordinates to give the training data's unit; null: by the files' CRS

evaluation:
  protocol: null  # single, tta or voting
  min_instance_points: null  # smaller objects do not count toward AP
  metrics: {}  # your own, such as +evaluation.metrics.mine._target_=mine.Mine; null drops a stored one

tiling:
  max_points: null  # voxels in a tile
  overlap: null  # a tile's margin on each side, as a fraction of its width

instances: {}  # changes to the post-processing, such as +instances.min_score=0.5
num_queries: null  # the decoder's queries for each tile

trainer:
  accelerator: auto  # auto (a GPU if there is one), cpu or cuda
  devices: 1  # processes that share the scenes, as the ranks of torchrun or srun do

loader:
  workers: null  # threads that prepare tiles; null: none on a CPU, up to 8 beside a GPU

logger: none  # or wandb: a job in the training run's group, in the project that WANDB_PROJECT names
