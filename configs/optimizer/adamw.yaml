kind: adamw
betas: [0.9, 0.999]
