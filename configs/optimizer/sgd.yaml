kind: sgd  # the built-in optimiser
momentum: 0.9  # as in torch's SGD
nesterov: false  # likewise
