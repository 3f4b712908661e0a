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
  root: null  # the demo needs none
  dataset: {}  # changes to the data set's options, such as +data.dataset.test_area=1
  label_field: null
  instance_field: null  # false: the files have none, so give semantic scores only
  classes: null  # the model's classes with the codes of these files, or coarser classes
  ignore: null
  recode: null
  up_axis: null
  unit: null  # of the training data, such as ft, if the checkpoint does not know it
  scale: null  # multiplies coordinates to give the training data's unit; null: by the files' CRS

evaluation:
  protocol: null  # single, tta or voting
  min_instance_points: null
  metrics: {}  # your own, such as +evaluation.metrics.mine._target_=mine.Mine; null drops a stored one

tiling:
  max_points: null
  overlap: null

instances: {}  # changes to the post-processing, such as +instances.min_score=0.5
num_queries: null

trainer:
  accelerator: auto  # auto (a GPU if there is one), cpu or cuda
  devices: 1  # processes that share the scenes

loader:
  workers: null  # threads that prepare tiles; null: none on a CPU, up to 8 beside a GPU

logger: none  # or wandb: a job in the training run's group, in the project that WANDB_PROJECT names
