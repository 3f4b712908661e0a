"""A random sample of a file of any size."""

from __future__ import annotations

import numpy as np

from stratformer.io.reader import CloudReader
from stratformer.structures.cloud import PointCloud


def sample_points(reader: CloudReader, count: int) -> tuple[PointCloud, int]:
    """`count` of the finite points (all, if there are fewer) in file order, and how many there are.

    The sample is uniform and always the same. Memory follows `count`, not the file.
    """
    rng = np.random.default_rng(0)
    kept: list[PointCloud] = []
    keys, limit, finite = np.empty(0), 1.0, 0
    for chunk in reader.chunks():
        # Each point draws a key and the lowest keys win, so a key above the present limit can be dropped at once.
        drawn = np.where(np.isfinite(chunk.xyz).all(axis=1), rng.random(len(chunk)), np.inf)
        finite += int(np.isfinite(drawn).sum())
        rows = np.flatnonzero(drawn < limit)
        sample, keys = PointCloud.concatenate([*kept, chunk.select(rows)]), np.append(keys, drawn[rows])
        if len(keys) > count:
            limit = np.partition(keys, count)[count]
            sample, keys = sample.select(keys < limit), keys[keys < limit]
        kept = [sample]
    return kept[0], finite
