name: one_cycle  # one_cycle (torch's OneCycleLR, which also cycles Adam's momentum), cosine or step
warmup: 0.1  # a fraction of the run if below 1, otherwise steps, up to a third of the run
milestones: [0.6, 0.8]  # step: the fractions of the run at which the rate falls
gamma: 0.1  # step: the factor by which it falls
