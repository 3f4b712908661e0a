# @package _global_
# Semantic, instance and panoptic segmentation, set up to learn from few scenes.
defaults:
  - backbone@model.backbone: small
  - _self_

model:
  _target_: stratformer.models.PanopticSegmenter  # a backbone, a class head and a query decoder
  decoder:
    num_queries: 64  # per crop or tile; a few times the objects in one
    queries: things  # seeds among things or all points; or learned, with the next two off and hungarian assignment
    seed_features: true  # a query starts from its seed's features
    centre_votes: true  # points vote for their object's centre, and a mask fades with the distance from its mean vote
    iou_scores: true  # predict each mask's IoU
    width: 64  # the queries' channels
    heads: 4  # of their attention
    feedforward: 256  # the width of their MLP
    rounds: 1  # passes over the levels
    shared_rounds: true  # all with the same weights
    level_embedding: false  # a learned vector per level
    pre_norm: false  # norms before each branch
    dropout: 0.0  # attention included
    position_voxels: 32  # the unit of the Fourier positions; null: the scene's box
    fourier_scale: 1.0  # their cycles per unit
    superpoints: null  # mean or max pools over data.superpoint_field, and a superpoint counts once in the loss
    max_keys: null  # in training, attend to a random subset: a cap per scene for each attended level, coarsest first

instance_loss:
  _target_: stratformer.losses.PanopticLoss  # or your own, which is given the other loss as `semantic`
  assignment: seeds  # or hungarian, with costs under the weights below
  reduction: scene_mean  # a mean over scenes, or mask3d: the mask terms are summed over a device's batch
  class_weight: 2.0  # the queries' cross-entropy
  bce_weight: 5.0  # the mask terms; each object weighs the same, however many queries it has
  dice_weight: 2.0  # the other mask term
  iou_weight: 1.0  # the predicted IoU against that of the query's own mask
  vote_weight: 4.0  # the votes' L1 error, in units of the scene's mean object radius
  semantic_weight: 4.0  # the semantic loss, set under `loss`
  no_object_weight: 0.1  # in the cross-entropy, of a query without an object

instances:  # stored in the checkpoint; see docs/instances.md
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
