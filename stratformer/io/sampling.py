"""A random sample of a file of any size."""

import numpy as np

from stratformer.io.reader import CloudReader
from stratformer.structures.cloud import PointCloud


def sample_points(reader: CloudReader, count: int) -> tuple[PointCloud, np.ndarray, int]:
    """`count` of the finite points (all, if there are fewer) in file order, their rows, and how many there are.

    The sample is uniform and always the same. Memory follows `count`, not the file.
    """
    rng = np.random.default_rng(0)
    kept: list[PointCloud] = []
    keys, rows, limit, finite, start = np.empty(0), np.empty(0, np.int64), 1.0, 0, 0
    for chunk in reader.chunks():
        # Each point draws a key and the lowest keys win, so a key above the present limit can be dropped at once.
        drawn = np.where(np.isfinite(chunk.xyz).all(axis=1), rng.random(len(chunk)), np.inf)
        finite += int(np.isfinite(drawn).sum())
        new = np.flatnonzero(drawn < limit)
        sample = PointCloud.concatenate([*kept, chunk.select(new)])
        keys, rows, start = np.append(keys, drawn[new]), np.append(rows, start + new), start + len(chunk)
        if len(keys) > count:
            limit = np.partition(keys, count)[count]
            wins = keys < limit
            sample, keys, rows = sample.select(wins), keys[wins], rows[wins]
        kept = [sample]
    return kept[0], rows, finite
