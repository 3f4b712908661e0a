"""How much a checkpoint's results depend on the tiles.

python scripts/benchmarks/tiling.py CHECKPOINT DATA_ROOT [--split val] [--tile-points N] [--overlap X]

A semantic model is run twice, the second time with the tile grid moved by half a tile, and the changed labels are
counted. A panoptic model is run on whole scenes, and on scenes forced into at least four tiles.
"""

import argparse
from dataclasses import replace

import numpy as np

from stratformer.checkpoint.format import Checkpoint
from stratformer.checkpoint.settings import Tiling
from stratformer.data.sources import open_dataset
from stratformer.data.sources.scenes import Scene
from stratformer.evaluation.scenes import add_scenes, new_evaluation
from stratformer.evaluation.scores import Evaluation
from stratformer.evaluation.tables import format_table
from stratformer.inference.tiles.blocks import SpooledScene
from stratformer.inference.tiles.passes import Block
from stratformer.inference.tiles.protocols import PROTOCOLS


def tile_widths(checkpoint: Checkpoint, scene: Scene, tiling: Tiling) -> np.ndarray:
    """[tiles, 2]: the extent along x and y, in voxels, of the points that each tile owns."""
    preprocessing, cloud = checkpoint.preprocessing, scene.load()
    spooled = SpooledScene(scene.name, preprocessing, tiling)
    spooled.add(preprocessing.select(cloud, scene.name), len(cloud))
    widths = []
    for points, box in spooled.blocks():
        voxels = points.xyz[preprocessing.sample_voxels(points, np.zeros(3))[0], :2] / preprocessing.voxel_size
        tiles = Block(points, box, preprocessing, tiling, PROTOCOLS["single"]).tiles
        widths += [np.ptp(voxels[tile.voxels[tile.owned]], axis=0) for tile in tiles]
    return np.array(widths)


def run(checkpoint: Checkpoint, scene: Scene, tiling: Tiling) -> tuple[Evaluation, np.ndarray]:
    results = []
    tiled = replace(checkpoint, tiling=tiling)
    evaluation = new_evaluation(tiled)
    add_scenes(evaluation, tiled, [scene], on_scene=lambda *found: results.append(found[2].labels))
    return evaluation, results[0]


def move_grid(checkpoint: Checkpoint, scenes: list[Scene]) -> None:
    rows, changes = [], []
    for scene in scenes:
        widths = tile_widths(checkpoint, scene, checkpoint.tiling)
        shift = np.median(widths.min(axis=1)) / 2  # Of the short sides, so that no cut lands on an old one.
        before, labels = run(checkpoint, scene, checkpoint.tiling)
        after, moved = run(checkpoint, scene, replace(checkpoint.tiling, shift=float(shift)))
        changes.append(labels != moved)
        scores = [f"{100 * evaluation.scores()['miou']:.1f}" for evaluation in (before, after)]
        rows.append([scene.name, str(len(widths)), f"{shift:.0f}", *scores, f"{changes[-1].mean():.2%}"])
    rows.append(["all", "", "", "", "", f"{np.concatenate(changes).mean():.2%}"])
    print(format_table(["scene", "tiles", "shift in voxels", "mIoU", "mIoU moved", "labels changed"], rows))


def force_tiles(checkpoint: Checkpoint, scenes: list[Scene]) -> None:
    whole, tiled, counts = [], [], []
    for scene in scenes:
        tiling = replace(checkpoint.tiling, max_points=scene.num_points)
        whole.append(run(checkpoint, scene, tiling)[0])
        while (count := len(tile_widths(checkpoint, scene, tiling))) < 4:
            tiling = replace(tiling, max_points=int(0.9 * tiling.max_points))
        tiled.append(run(checkpoint, scene, tiling)[0])
        counts.append(count)
    keys = ["object_f1", "pq", "ap", "miou"]
    scores = {"1": Evaluation.pool(whole).scores(), f"{min(counts)} to {max(counts)}": Evaluation.pool(tiled).scores()}
    rows = [[tiles, *(f"{100 * values[key]:.1f}" for key in keys)] for tiles, values in scores.items()]
    print(format_table(["tiles per scene", *keys], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("root")
    parser.add_argument("--split", default="val")
    parser.add_argument("--tile-points", type=int, help="for a semantic model; default: the checkpoint's")
    parser.add_argument("--overlap", type=float, help="default: the checkpoint's")
    options = parser.parse_args()
    checkpoint = Checkpoint.load(options.checkpoint)
    checkpoint.tiling = checkpoint.tiling.with_changes(max_points=options.tile_points, overlap=options.overlap)
    scenes = open_dataset(checkpoint.dataset, options.root).scenes(options.split)
    (force_tiles if checkpoint.is_panoptic else move_grid)(checkpoint, scenes)


if __name__ == "__main__":
    main()
