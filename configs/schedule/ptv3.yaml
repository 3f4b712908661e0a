# The cycle of the published recipes of Point Transformer V3 and LitePT.
defaults:
  - one_cycle
  - _self_

warmup: 0.05
first: 0.1
last: 0.0001
