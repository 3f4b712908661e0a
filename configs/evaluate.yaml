# A null means: as stored in the checkpoint.
checkpoint: null  # required; give it several times to compare checkpoints
split: val
run_dir: null  # a new folder under runs/
pool: false  # also score the scenes of all checkpoints together, as 6-fold cross-validation does
submission: false  # write ScanNet's submission files
allow_import: false  # import your own classes that the checkpoint names

data:
  root: null  # the demo needs none
  dataset: {}  # changes to the data set's options, such as +data.dataset.test_area=1
  label_field: null
  instance_field: null  # false: the files have none, so give semantic scores only
  classes: null  # the same classes, with the codes of these files
  ignore: null

evaluation:
  protocol: null  # single, tta or voting
  min_instance_points: null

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

logger: wandb  # wandb: a job in the training run's group, if it has one; or none
