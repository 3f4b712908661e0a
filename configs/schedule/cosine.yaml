defaults:
  - one_cycle
  - _self_

name: cosine
