# Point Transformer V3 (Wu et al., CVPR 2024) at its published size: arguments of stratformer.models.SerializedBackbone.
kind: serialized
variant: ptv3
voxel_size: ${data.voxel_size}
channels: [32, 64, 128, 256, 512]  # one entry per level, finest first; voxels double with each level
depths: [2, 2, 2, 6, 2]
heads: [2, 4, 8, 16, 32]
decoder_channels: [64, 64, 128, 256]  # null: no decoder, and the heads read all levels side by side
decoder_depths: [2, 2, 2, 2]
decoder_heads: [4, 4, 8, 16]
patch_size: 1024  # the voxels that attend to each other
norm: null  # batch or layer, in the stem and between levels; null: the variant's own
drop_path: 0.3
shuffle: true  # in training, take the four curves in a random order
activation_checkpointing: false
