"""Seams, workers and planning of a survey, each measured in one run.

python scripts/benchmarks/survey.py seams CHECKPOINT TILE FOLDER       a tile cut into four files, against the whole
python scripts/benchmarks/survey.py workers CHECKPOINT TILE FOLDER     two single-threaded workers against one
python scripts/benchmarks/survey.py planning CHECKPOINT TILE FOLDER    10,000 tiny tiles, or --tiles N

The surveys are made of the LAS or LAZ file TILE, in FOLDER, which must not exist. `workers` needs two idle cores.
"""

import argparse
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import laspy
import numpy as np
from rasterio.merge import merge

from stratformer.inference.neighbours import Neighbours
from stratformer.survey import predict_files, read_status
from stratformer.viz.check_page import write_check_page


def seams(checkpoint: str, tile: Path, folder: Path) -> None:
    las = laspy.read(tile)
    quarter = (las.x > np.median(las.x)) + 2 * (las.y > np.median(las.y))
    for index in range(4):
        las[quarter == index].write(folder / "in" / f"{index}.laz")
    predict_files(checkpoint, tile, folder / "whole" / "tile.laz")
    with timed(f"{len(las.points):,} points in four files"):
        predict_files(checkpoint, folder / "in", folder / "together")
    for index in range(4):
        predict_files(checkpoint, folder / "in" / f"{index}.laz", folder / "alone")
    whole = laspy.read(folder / "whole" / "tile.laz").pred_label[np.argsort(quarter, kind="stable")]
    for name in ("together", "alone"):
        labels = np.concatenate([laspy.read(folder / name / f"{index}.laz").pred_label for index in range(4)])
        print(f"four files labelled {name}: {(labels == whole).mean():.2%} of the labels are those of the whole")
    rows = []
    for inputs, output in ((tile, folder / "whole" / "tile.laz"), (folder / "in", folder / "together")):
        table = folder / f"{output.stem}.csv"
        predict_files(checkpoint, inputs, output, skip_finished=True, terrain=True, objects=table)
        rows.append(len(table.read_text().splitlines()) - 1)
    uncut = merge([folder / "whole" / "tile.dtm.tif"], masked=True)[0]
    cut = merge(sorted((folder / "together").glob("*.dtm.tif")), masked=True)[0]
    print(f"the terrain differs by at most {abs(cut - uncut).max():.3f}; {rows[1]} buildings against {rows[0]}")


def workers(checkpoint: str, tile: Path, folder: Path) -> None:
    import distributed
    import torch

    lay_out(laspy.read(tile), folder / "in", 12)
    seconds = {}
    for count in (1, 2):
        options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        with distributed.LocalCluster(n_workers=count, **options) as cluster, cluster.get_client() as client:
            client.run(torch.set_num_threads, 1)
            predict_files(checkpoint, folder / "in", folder / f"warm{count}", scheduler=cluster.scheduler_address)
            start = time.perf_counter()
            predict_files(checkpoint, folder / "in", folder / f"out{count}", scheduler=cluster.scheduler_address)
            seconds[count] = time.perf_counter() - start
    print(f"12 tiles: {seconds[1]:.1f} s on one worker, {seconds[2]:.1f} s on two: {seconds[1] / seconds[2]:.2f} times")


def planning(checkpoint: str, tile: Path, folder: Path, count: int) -> None:
    def stop(_outcome: object) -> None:
        raise InterruptedError

    las = laspy.read(tile)
    las = las[(las.x < las.x.min() + 10) & (las.y < las.y.min() + 10)]
    lay_out(las[np.arange(0, len(las), len(las) // 50 + 1)], folder / "in", count)
    with timed(f"{count:,} tiles: until the first is labelled"), suppress(InterruptedError):
        predict_files(checkpoint, folder / "in", folder / "out", on_outcome=stop)
    with mock.patch.object(Neighbours, "lend", return_value=[]):  # Margins would take long and leave the same records.
        predict_files(checkpoint, folder / "in", folder / "out", skip_finished=True)
    with timed("finding that all are finished"):
        predict_files(checkpoint, folder / "in", folder / "out", skip_finished=True)
    with timed("status"):
        assert all(tile.state == "finished" for tile in read_status(folder / "out"))
    with timed("the check page"):
        write_check_page(folder / "out", read_status(folder / "out"), folder / "check.html")


def lay_out(las: laspy.LasData, folder: Path, count: int) -> None:
    """Write copies of a tile side by side."""
    corner, columns = np.array([las.X, las.Y]), math.ceil(math.sqrt(count))
    for index in range(count):
        las.X, las.Y = corner + (np.ptp(corner, axis=1) * divmod(index, columns))[:, None]
        las.write(folder / f"{index:05}.laz")


@contextmanager
def timed(what: str) -> Iterator[None]:
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    print(f"{what}: {time.perf_counter() - wall:.1f} s, {time.process_time() - cpu:.1f} CPU s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["seams", "workers", "planning"])
    parser.add_argument("checkpoint")
    parser.add_argument("tile", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tiles", type=int, default=10_000)
    options = parser.parse_args()
    (options.folder / "in").mkdir(parents=True)
    measure: Any = {"seams": seams, "workers": workers, "planning": partial(planning, count=options.tiles)}[
        options.what
    ]
    measure(options.checkpoint, options.tile, options.folder)


if __name__ == "__main__":
    main()
