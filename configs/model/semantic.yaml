defaults:
  - backbone: small

_target_: stratformer.models.SemanticSegmenter
