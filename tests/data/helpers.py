"""Small labelled scans and data configs for the data tests."""

import numpy as np

from stratformer.data.setup import DataSetup
from stratformer.io import PointCloud, write_cloud

CLASSES = [{"name": "ground", "codes": 2}, {"name": "tree", "codes": [4, 5], "output": 5, "thing": True}]


def field_scan(count=3000, side=20.0, seed=0, origin=(0.0, 0.0, 0.0)):
    """Flat ground with a tenth of the points in trees above it, on a centimetre grid like a real survey."""
    rng = np.random.default_rng(seed)
    tree = rng.random(count) < 0.1
    xyz = np.column_stack([rng.uniform(0, side, (count, 2)), np.where(tree, rng.uniform(1, 5, count), 0)]).round(2)
    fields = {
        "label": np.where(tree, 4, 2).astype(np.uint8),
        "instance": np.where(tree, xyz[:, 0] // 5, -1).astype(np.int32),
        "serial": np.arange(count, dtype=np.float32),
        **{channel: rng.integers(0, 256, count).astype(np.uint8) for channel in ("red", "green", "blue")},
    }
    return PointCloud(xyz + origin, fields)


def write_folder(root, **scan_arguments):
    for seed, name in enumerate(["train/a.ply", "train/b.ply", "val/c.ply"]):
        write_cloud(root / name, field_scan(seed=seed, **scan_arguments))
    return root


def setup_for(root, **changes):
    config = {"root": str(root), "classes": CLASSES, "voxel_size": 0.25, "crop_points": 300, "batch_points": 700}
    return DataSetup(config | changes)


def first_samples(train, count=4, epoch=0):
    keys = [key for batch in train.plan().batches(epoch) for key in batch]
    return [train[key] for key in keys[:count]]
