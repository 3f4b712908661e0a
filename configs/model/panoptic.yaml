# @package _global_
# Semantic, instance and panoptic segmentation, set up to learn from few scenes. docs/instances.md explains each key.
defaults:
  - backbone@model.backbone: small
  - _self_

model:
  _target_: stratformer.models.PanopticSegmenter
  decoder:
    num_queries: 64  # per crop or tile; a few times the objects in one
    queries: things  # things, points or learned
    seed_features: true
    centre_votes: true
    iou_scores: true
    width: 64
    heads: 4
    feedforward: 256
    rounds: 1
    shared_rounds: true
    level_embedding: false
    pre_norm: false
    dropout: 0.0
    position_voxels: 32  # null: positions relative to the scene's box
    fourier_scale: 1.0
    superpoints: null  # mean or max, with data.superpoint_field
    max_keys: null  # in training: a cap per scene for each attended level, coarsest first

instance_loss:
  _target_: stratformer.losses.PanopticLoss
  assignment: seeds  # or hungarian
  reduction: scene_mean  # or mask3d
  class_weight: 2.0
  bce_weight: 5.0
  dice_weight: 2.0
  iou_weight: 1.0
  vote_weight: 4.0
  semantic_weight: 4.0
  no_object_weight: 0.1

instances:  # stored in the checkpoint
  max_masks: 100
  duplicate_iou: 0.5
  split_distance: null
  min_score: 0.3
  max_overlap: 0.3
  min_object_voxels: 10

data:
  augment:
    paste: {}

validation:
  monitor: pq
