wandb:
  project: null  # null: WANDB_PROJECT, or stratformer
  entity: null  # null: WANDB_ENTITY, or your default
  name: null  # null: the name of run_dir
  group: null  # null: a group of its own, which the run's evaluations join
  tags: []  # labels of the run
  mode: null  # online or offline; null: WANDB_MODE, or online if somebody is logged in
  panel_scenes: null  # val scenes whose points go to W&B for 3D panels; null: none, but 2 of the generated demo rooms
  panel_points: 10000  # the most points in one panel; panels are sent up to six times a run
  upload_best: false  # store best.ckpt as an artifact
