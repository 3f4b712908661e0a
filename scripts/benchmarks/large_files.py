"""Time and peak memory of `stratformer predict` on large, shuffled LAZ files.

python scripts/benchmarks/large_files.py FOLDER --tiles lidarhd/train/town_*.laz --checkpoint best.ckpt

Each file repeats the given tiles side by side, with its rows in random order: the worst case for a reader that
works tile by tile. Files that FOLDER already holds are reused. Without a checkpoint they are only made.
Peak memory comes from `os.wait4`, so this runs on Linux and macOS.
"""

import argparse
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import laspy
import numpy as np

from stratformer._files import atomic_path
from stratformer.io import copy_cloud

CHUNK = 1_000_000


def make_survey(path: Path, tiles: list[Path], num_points: int) -> None:
    """Write `num_points` shuffled points: copies of `tiles`, which share a point format, on a square grid."""
    sources = [laspy.read(tile) for tile in tiles]
    header = sources[0].header
    records = np.concatenate([source.points.array for source in sources])
    xyz = np.concatenate([source.xyz - source.xyz.min(axis=0) for source in sources])
    tile_of_record = np.repeat(np.arange(len(sources)), [len(source.points) for source in sources])
    pitch = xyz[:, :2].max()
    columns = math.ceil(math.sqrt(num_points / len(records) * len(sources)))
    order = np.random.default_rng(0).permutation(num_points)
    with atomic_path(path) as temporary, laspy.open(temporary, "w", header=header, do_compress=True) as writer:
        for start in range(0, num_points, CHUNK):
            copy, row = np.divmod(order[start : start + CHUNK], len(records))
            north, east = np.divmod(copy * len(sources) + tile_of_record[row], columns)
            points = laspy.ScaleAwarePointRecord(records[row], header.point_format, header.scales, header.offsets)
            points.x = header.mins[0] + xyz[row, 0] + east * pitch
            points.y = header.mins[1] + xyz[row, 1] + north * pitch
            points.z = header.mins[2] + xyz[row, 2]
            writer.write_points(points)


def write_survey(path: Path, tiles: list[Path], num_points: int) -> None:
    make_survey(laz := path.with_suffix(".laz"), tiles, num_points)
    if path != laz:
        copy_cloud(laz, path)


def measure(checkpoint: Path, path: Path) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak GB of one prediction in a process of its own."""
    output = path.with_name(f"labelled_{path.name}")
    command = [sys.executable, "-m", "stratformer", "predict", str(checkpoint), str(path), "-o", str(output)]
    command += ["--overwrite"]
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    if status:
        raise SystemExit(f"The prediction of {path} failed.")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak_bytes / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tiles", type=Path, nargs="+", help="LAS or LAZ tiles of equal size to repeat")
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--millions", type=float, nargs="+", default=[3, 30])
    parser.add_argument("--suffix", default=".laz", help="such as .csv, with --millions 0.2 2")
    options = parser.parse_args()

    paths = {millions: options.folder / f"shuffled_{millions:g}m{options.suffix}" for millions in options.millions}
    missing = {millions: path for millions, path in paths.items() if not path.exists()}
    if missing and not options.tiles:
        parser.error("give --tiles to make the files")
    if missing and options.checkpoint:
        # A child's peak memory starts at its parent's, so this process must stay small.
        make = [str(options.folder), "--tiles", *map(str, options.tiles), "--millions", *map(str, missing)]
        make += ["--suffix", options.suffix]
        subprocess.run([sys.executable, __file__, *make], check=True)
    elif missing:
        options.folder.mkdir(parents=True, exist_ok=True)
        for millions, path in missing.items():
            write_survey(path, options.tiles, round(millions * 1_000_000))
    if not options.checkpoint:
        return

    results = {millions: measure(options.checkpoint, path) for millions, path in paths.items()}
    print("| points | wall s | CPU s | peak GB | points per second |\n|---|---|---|---|---|")
    for millions, (wall, cpu, peak) in results.items():
        print(f"| {millions:g} million | {wall:.0f} | {cpu:.0f} | {peak:.2f} | {millions * 1e6 / wall:,.0f} |")
    wall, cpu, peak = np.divide(results[max(results)], results[min(results)])
    print(f"largest / smallest: wall time {wall:.2f}, CPU time {cpu:.2f}, peak memory {peak:.2f}")


if __name__ == "__main__":
    main()
