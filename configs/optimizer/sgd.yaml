kind: sgd
momentum: 0.9
nesterov: false
