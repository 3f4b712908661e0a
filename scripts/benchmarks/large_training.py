"""Peak memory and step time of `stratformer train` on four large files, against the same recipe on small files.

python scripts/benchmarks/large_training.py LARGE.laz SMALL_ROOT SCRATCH

`large_files.py` makes LARGE.laz. It is linked four times as the train split and once as the val split, and SCRATCH
needs about 45 bytes per training point for the cache. Peak memory comes from `os.wait4`: Linux and macOS only.
"""

import argparse
import csv
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def train(title: str, root: Path, scratch: Path, overrides: list[str]) -> float:
    """Prints the figures of a run in a process of its own. Returns its median step in seconds, loading included."""
    with tempfile.TemporaryDirectory(dir=scratch) as run_dir:
        settings = [f"data.root={root}", f"run_dir={run_dir}", "logger=csv", "trainer.max_steps=100", *overrides]
        command = [sys.executable, "-m", "stratformer", "train", "experiment=lidar", *settings]
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, env=os.environ | {"XDG_CACHE_HOME": str(scratch)}).pid, 0)
        if status:
            raise SystemExit(f"Training on {root} failed.")
        with next(Path(run_dir).rglob("metrics.csv")).open() as table:
            rows = [row for row in csv.DictReader(table) if row["speed/step_seconds"]]
    step = statistics.median(float(row["speed/step_seconds"]) + float(row["speed/loader_wait_seconds"]) for row in rows)
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"== {title}: {time.perf_counter() - start:.0f} s ({usage.ru_utime + usage.ru_stime:.0f} CPU-s), "
        f"{step * 1000:.0f} ms per step, peak {peak_bytes / 1e9:.2f} GB",
        flush=True,
    )
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("large", "small_root", "scratch"):
        parser.add_argument(name, type=Path)
    parser.add_argument("overrides", nargs="*", help="further settings for every run")
    arguments = parser.parse_args()
    scratch = arguments.scratch.absolute()
    for name in ("train/a", "train/b", "train/c", "train/d", "val/e"):
        link = scratch / "survey" / f"{name}{arguments.large.suffix}"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(arguments.large.absolute())
    train("large files, with any preparation", scratch / "survey", scratch, arguments.overrides)
    large = train("large files, prepared", scratch / "survey", scratch, arguments.overrides)
    small = train("small files", arguments.small_root, scratch, arguments.overrides)
    print(f"== a step on large files takes {large / small:.2f} times as long")


if __name__ == "__main__":
    main()
