"""Generated surveys, and a look into output folders."""

import numpy as np

from stratformer.io import read_cloud
from tests.inference.scans import survey

SIDE = 10


def files(folder):
    """Those that a user sees, and any unfinished ones."""
    found = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    return sorted(path.as_posix() for path in found if ".stratformer" not in path.parts)


def write_tile(path, column, row=0, height=0, seed=None, count=250):
    """A tile of a survey whose tiles touch."""
    path.parent.mkdir(parents=True, exist_ok=True)
    origin = (700_000 + SIDE * column, 6_000_000 + SIDE * row, height)
    survey(count, 100 * row + column if seed is None else seed, origin, side=SIDE).write(path)


def same_labels(first, second):
    first, second = read_cloud(first).fields, read_cloud(second).fields
    return all(np.array_equal(first[name], second[name]) for name in ("pred_label", "pred_score"))
