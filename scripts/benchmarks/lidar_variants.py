"""Writes sparser, steeper and stretched copies of a lidar val split, to see how a model would fare on other sites.

python scripts/benchmarks/lidar_variants.py DATA_ROOT OUT
stratformer evaluate checkpoint=FILE data.root=OUT split=val
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from stratformer.data.sources.folder import FolderDataset
from stratformer.io import PointCloud, write_cloud

FIELDS = ("classification", "return_number", "number_of_returns", "intensity")
GROUND = 2


def variants(cloud: PointCloud) -> Iterator[tuple[str, PointCloud]]:
    x, y, z = (cloud.xyz - cloud.xyz.min(axis=0)).T
    sparse = np.random.default_rng(0).random(len(cloud)) < 1 / 3
    hill = 0.45 * x + 0.25 * y + 2 * np.sin(x / 9) + 1.5 * np.cos(y / 7)  # 27 degrees on average, up to 40

    def with_heights(heights: np.ndarray) -> PointCloud:
        return PointCloud(np.column_stack([x, y, heights]), {name: cloud.fields[name] for name in FIELDS})

    yield "unchanged", with_heights(z)
    yield "sparse", with_heights(z).select(sparse)
    yield "steep", with_heights(z + hill)
    yield "low", with_heights(z * 0.7)
    yield "tall", with_heights(z * 1.5)
    yield "bare", with_heights(z + hill / 3).select(sparse & (cloud.fields["classification"] == GROUND))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root")
    parser.add_argument("out")
    arguments = parser.parse_args()
    for scene in FolderDataset(arguments.root).scenes("val"):
        for name, variant in variants(scene.load()):
            write_cloud(Path(arguments.out, "val", name, f"{scene.name}.ply"), variant)
