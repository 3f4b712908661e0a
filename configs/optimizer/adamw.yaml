kind: adamw  # the built-in optimiser
betas: [0.9, 0.999]  # as in torch's AdamW
