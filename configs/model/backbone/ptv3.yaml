# Point Transformer V3 (Wu et al., CVPR 2024) at its published size: arguments of stratformer.models.SerializedBackbone.
kind: serialized  # the built-in backbone
variant: ptv3  # the wiring: ptv3, ptv3_2023, ptv3_rpe, litept, sonata or utonia
voxel_size: ${data.voxel_size}  # that of the data
channels: [32, 64, 128, 256, 512]  # one entry per level, finest first; voxels double with each level
depths: [2, 2, 2, 6, 2]  # blocks at each level
heads: [2, 4, 8, 16, 32]  # of attention
decoder_channels: [64, 64, 128, 256]  # null: no decoder, and the heads read all levels side by side
decoder_depths: [2, 2, 2, 2]  # blocks on the way up
decoder_heads: [4, 4, 8, 16]  # their heads
patch_size: 1024  # the voxels that attend to each other
norm: null  # batch or layer, in the stem and between levels; null: the variant's own
drop_path: 0.3  # stochastic depth of the deepest blocks
shuffle: true  # in training, take the four curves in a random order
activation_checkpointing: false  # recompute blocks to save memory
