wandb:
  project: stratformer
  entity: null
  name: null  # null: the name of run_dir
  group: null  # null: a group of its own, which the run's evaluations join
  tags: []
  mode: null  # online or offline; null: WANDB_MODE, or online if somebody is logged in
  panel_scenes: 2  # validation scenes shown in 3D
  panel_points: 10000  # the most points in one panel
  upload_best: false  # store best.ckpt as an artifact
