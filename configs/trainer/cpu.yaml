# Arguments of Lightning's Trainer. Add others with +trainer.NAME=VALUE.
accelerator: cpu  # trainer=gpu sets cuda
devices: null  # per node; null: as many as torchrun or srun started, otherwise 1
num_nodes: null  # null: as many as the launcher started
precision: 32-true  # or bf16-mixed, which trainer=gpu sets; on a GPU also 16-mixed. Validation is in float32
max_steps: null  # optimiser steps; the schedule spans them
max_epochs: 100  # passes over the data, if max_steps is null; setting it replaces an experiment's max_steps
accumulate_grad_batches: 1  # batches per rank and optimiser step
gradient_clip_val: 5.0  # largest gradient norm; null: no clipping
sync_batchnorm: false  # GPUs only
log_every_n_steps: 10  # between the figures sent to the logger
enable_progress_bar: true  # show progress
