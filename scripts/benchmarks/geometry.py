"""Sampling, neighbours and windows on the standard room, beside SciPy, fpsample and NumPy, all on one thread.

python scripts/benchmarks/geometry.py [--points 80000]
"""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import fpsample
import numpy as np
import torch
from harness import Comparison, print_table, room, time_in_turns
from scipy.spatial import cKDTree

from stratformer.geometry.windows import StratifiedWindows
from stratformer.models.backbones.stratified.geometry import GeometryBuilder
from stratformer.ops import farthest_point_sample, knn

VOXEL, WINDOW_VOXELS, SPARSE_KEY_SCALE, DEPTHS = 0.04, 4, 8, (2, 2, 6, 2)


def _tree(xyz: np.ndarray) -> cKDTree:
    return cKDTree(xyz, balanced_tree=False, compact_nodes=False)  # faster to build, and no slower to search here


def _exact_samplers(xyz: np.ndarray, count: int) -> dict[str, Callable[[], np.ndarray]]:
    heights = [height for height in (5, 7, 8, 9) if 2**height < len(xyz)]
    samplers = {f"kd-line, h={h}": partial(fpsample.bucket_fps_kdline_sampling, xyz, count, h, 0) for h in heights}
    return {**samplers, "kd-tree": partial(fpsample.bucket_fps_kdtree_sampling, xyz, count, 0)}


def _lists(cell_of_group: np.ndarray, cell_of_row: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every (group, row of the group's cell)."""
    order = np.argsort(cell_of_row, kind="stable")
    begin, end = (np.searchsorted(cell_of_row[order], cell_of_group, side) for side in ("left", "right"))
    group = np.repeat(np.arange(len(begin)), end - begin)
    return group, order[np.arange(len(group)) + (end - np.cumsum(end - begin))[group]]


def _numpy_windows(xyz: np.ndarray, sparse: np.ndarray, window: float, shift: int) -> tuple[int, np.ndarray]:
    """The number of pairs, and the keys group by group."""
    halves = ((xyz.astype(np.float64) - xyz.min(0)) / (window / 2)).astype(np.int64)
    small, large = (np.ravel_multi_index(c.T, c.max(0) + 1) for c in ((halves + shift) >> 1, (halves + 2 * shift) >> 2))
    _, first, queries = np.unique(small * (large.max() + 1) + large, return_index=True, return_counts=True)
    dense_group, dense_keys = _lists(small[first], small)
    sparse_group, picks = _lists(large[first], large[sparse])
    elsewhere = small[sparse[picks]] != small[first][sparse_group]
    group = np.concatenate([dense_group, sparse_group[elsewhere]])
    keys = np.concatenate([dense_keys, sparse[picks][elsewhere]])
    return int(queries[group].sum()), keys[np.argsort(group, kind="stable")]


def library_geometry(xyz: np.ndarray) -> list[int]:
    """Do the work of `GeometryBuilder` with one sampling run and one tree per level. Returns the pair counts."""
    levels, pairs = [], []
    for level in range(len(DEPTHS)):
        height = max(1, int(np.log2(len(xyz))) // 2)
        picks = fpsample.bucket_fps_kdline_sampling(xyz, len(xyz) // 4 + 1, height, 0).astype(np.int64)
        sparse, window = picks[: len(xyz) // SPARSE_KEY_SCALE + 1], VOXEL * WINDOW_VOXELS * 2**level
        pairs += [_numpy_windows(xyz, sparse, window, shift)[0] for shift in (0, 1)]
        levels.append(_tree(xyz))
        xyz = xyz[picks]
    levels[0].query(levels[0].data[levels[0].indices], 34, distance_upper_bound=2.5 * VOXEL)
    for fine, coarse in pairwise(levels):
        fine.query(coarse.data[coarse.indices], 16)
        coarse.query(fine.data[fine.indices], 3)
    return pairs


def _check(what: str, ours: Any, theirs: Any, tolerance: float) -> None:
    if not np.allclose(ours, theirs, rtol=tolerance, atol=1e-7):
        raise SystemExit(f"{what} differ between ours and the baseline")


def _whole(xyz: torch.Tensor, offsets: torch.Tensor) -> Comparison:
    builder = GeometryBuilder(VOXEL, WINDOW_VOXELS, DEPTHS, StratifiedWindows(WINDOW_VOXELS, SPARSE_KEY_SCALE))
    pairs = [windows.pattern.num_pairs for level in builder(xyz, offsets).levels for windows in level.windows]
    # fpsample starts from another point than it is told to, so only level 0 has the same points on both sides.
    _check("pair counts", pairs[:2], library_geometry(xyz.numpy())[:2], 0.01)
    times = time_in_turns({"ours": partial(builder, xyz, offsets), "theirs": partial(library_geometry, xyz.numpy())}, 5)
    return Comparison("all geometry, 1 thread", "cKDTree, fpsample and NumPy", times["ours"], times["theirs"], "ms")


def _sampling(xyz: torch.Tensor, offsets: torch.Tensor) -> Comparison:
    points, count = xyz.numpy(), len(xyz) // 4 + 1
    samplers = _exact_samplers(points, count)
    picks = samplers["kd-tree"]().astype(np.int64)
    same_start = torch.cat([xyz[picks[:1]], xyz])
    ours = same_start[farthest_point_sample(same_start, torch.tensor([0, len(same_start)]), [count])].numpy()
    our_radius, their_radius = (_tree(sample).query(points)[0].max() for sample in (ours, points[picks]))
    _check("the radii that the picks cover", our_radius, their_radius, 1e-3)
    times = time_in_turns({"ours": partial(farthest_point_sample, xyz, offsets, [count]), **samplers}, 5)
    best = min(samplers, key=times.__getitem__)
    return Comparison("FPS of a quarter, 1 thread", f"fpsample ({best})", times["ours"], times[best], "ms")


def _neighbours(xyz: torch.Tensor, offsets: torch.Tensor, k: int = 16) -> Comparison:
    ours, points = partial(knn, xyz, offsets, xyz, offsets, k), xyz.numpy()

    def theirs() -> np.ndarray:
        return _tree(points).query(points, k)[0]

    _check("neighbour distances", ours()[1].numpy(), theirs(), 1e-6)
    times = time_in_turns({"ours": ours, "theirs": theirs}, 5)
    return Comparison(f"kNN, k = {k}, with the tree, 1 thread", "cKDTree", times["ours"], times["theirs"], "ms")


def compare(points: int = 80_000) -> list[Comparison]:
    xyz, offsets, threads = room(points)[0], torch.tensor([0, points]), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return [measure(xyz, offsets) for measure in (_whole, _sampling, _neighbours)]
    finally:
        torch.set_num_threads(threads)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--points", type=int, default=80_000)
    print_table(compare(**vars(parser.parse_args())))
