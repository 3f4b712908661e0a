# A W&B sweep. Each parameter reaches the command as a Hydra override.
#   wandb sweep configs/sweep.yaml
#   wandb agent SWEEP_ID
project: stratformer
method: bayes
run_cap: 20
metric:
  name: val/miou
  goal: maximize
parameters:
  optimizer.lr:
    distribution: log_uniform_values
    min: 0.001
    max: 0.02
  optimizer.weight_decay:
    values: [0.01, 0.05]
  loss.lovasz_weight:
    values: [0.0, 1.0]
command:
  - stratformer
  - train
  - experiment=demo
  - ${args_no_hyphens}
