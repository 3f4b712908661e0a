# Keyword arguments of stratformer.models.StratifiedBackbone. This size trains in minutes on a CPU.
voxel_size: ${data.voxel_size}  # that of the data
channels: [32, 64, 96, 128]  # one entry per level, finest first; each level keeps a quarter of the points
depths: [2, 2, 2, 2]  # blocks at each level
heads: [2, 4, 6, 8]  # of attention; a head size of 16 channels is fastest
window_voxels: 4  # the side of a window at level 0; it doubles with each level
bins_per_window: 8  # the resolution of the relative position tables
sparse_key_scale: 8  # one point in this many is also a key in a window twice as large; 0 gives plain windows (Swin)
level0_attention: true  # false: a second convolution instead, which is cheaper
norm: batch  # in the stem and the head; layer suits batches of one or two crops
point_mlp: 0  # the width of an MLP that adds each point's own features to the stem; 0: none
drop_path: 0.1  # stochastic depth of the last block, per point
activation_checkpointing: false  # recompute blocks to save memory
# Your own classes, each as {_target_: module.Class, ...}: see docs/models.md.
pattern: null  # your own windows
attention: null  # your own attention within them
block: null  # your own block around it
