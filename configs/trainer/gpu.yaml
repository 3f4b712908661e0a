defaults:
  - cpu

accelerator: cuda  # ROCm builds of torch go by this name too
precision: bf16-mixed
