"""Everything that needs a real GPU: the kernels' tests, a training smoke test, and the benchmarks.

    python scripts/check_gpu.py                        # all parts
    python scripts/check_gpu.py kernels                # needs only torch, NumPy, Triton and pytest, and no install
    python scripts/check_gpu.py --device cpu --small   # a rehearsal without a GPU

Every part runs even if an earlier one failed. The exit status is 0 only if all passed.
"""

import argparse
import csv
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
FIGURES = ("speed/step_seconds", "speed/loader_wait_seconds", "speed/points_per_second")
PEAKS = ("memory/gpu_peak_gb", "memory/process_gb")


def python(*arguments: str, **variables: str) -> bool:
    """Run Python on this checkout, installed or not, and say whether it succeeded."""
    print("\n$ python", *arguments, flush=True)
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"PYTHONPATH": path, **variables}
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment).returncode == 0


def kernels(device: str, small: bool) -> bool:
    tests = ["tests/ops/attention/test_conformance.py", "tests/ops/attention/test_triton.py"]
    selection = "triton and half_precision and head" if small else "not compiles_for_each_gpu"
    return python("-m", "pytest", "-q", *tests, "-k", selection, STRATFORMER_REQUIRE_BACKENDS="triton")


def training(device: str, small: bool) -> bool:
    """A few steps of the demo, then its checkpoint through `evaluate`."""
    with tempfile.TemporaryDirectory() as folder:
        rooms = ["data.dataset.train_rooms=2", "data.dataset.held_out_rooms=1"] if small else []
        trained = _train(device, folder, "experiment=demo", f"trainer.max_steps={2 if small else 60}", *rooms)
        best = f"checkpoint={folder}/checkpoints/best.ckpt"
        return trained and python("-m", "stratformer", "evaluate", best, f"run_dir={folder}/test", **_backend(device))


def benchmarks(device: str, small: bool) -> bool:
    """Attention alone, beside padded SDPA, FlexAttention and the edge list."""
    skip = [] if importlib.util.find_spec("torch_scatter") else ["scatter"]
    size = ["--points", "2000", "--skip", "flex", "scatter"] if small else ["--skip", *skip]
    windows = python("scripts/benchmarks/attention.py", "--device", device, *size, **_backend(device))
    cross = small or python("scripts/benchmarks/cross_attention.py", "--device", device, **_backend(device))
    return windows and cross


def model(device: str, small: bool) -> bool:
    """Step time, loader wait and memory of the S3DIS-size model, on generated rooms cropped to 80,000 voxels."""
    points, steps, rooms, density = (1000, 4, 2, 200) if small else (80_000, 60, 16, 20_000)
    overrides = [
        *("data=demo", "model/backbone=s3dis", f"data.voxel_size={0.2 if small else 0.015}"),
        *(f"data.dataset.train_rooms={rooms}", "data.dataset.held_out_rooms=1", f"data.dataset.density={density}"),
        *(f"data.crop_points={points}", f"trainer.max_steps={steps}", "trainer.log_every_n_steps=1"),
    ]
    with tempfile.TemporaryDirectory() as folder:
        if not _train(device, folder, *overrides):
            return False
        with next(Path(folder).rglob("metrics.csv")).open(newline="") as file:
            rows = [row for row in csv.DictReader(file) if row[FIGURES[0]]][steps // 2 :]  # The first half compiles.
    print("\n| S3DIS-size model | last half of the steps |\n|---|---|")
    for names, summarise in ((FIGURES, statistics.median), (PEAKS, max)):
        for name in (name for name in names if name in rows[0]):
            print(f"| {name}, {summarise.__name__} | {summarise([float(row[name]) for row in rows]):,.3f} |")
    return True


def _train(device: str, folder: str, *overrides: str) -> bool:
    common = [f"trainer={'gpu' if device == 'cuda' else 'cpu'}", "logger=csv", "trainer.enable_progress_bar=false"]
    return python("-m", "stratformer", "train", *overrides, *common, f"run_dir={folder}", **_backend(device))


def _backend(device: str) -> dict[str, str]:
    """By name, so that a fallback cannot pass for the kernel."""
    return {"STRATFORMER_BACKEND": "triton" if device == "cuda" else "cpu"}


def main() -> int:
    parts = {part.__name__: part for part in (kernels, training, benchmarks, model)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try the script itself")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {', '.join(sorted(unknown))}; choose from {', '.join(parts)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU; rehearse with --device cpu --small")

    python("-m", "stratformer", "doctor")
    passed = {name: parts[name](options.device, options.small) for name in options.parts or parts}
    print("", *(f"{name}: {'passed' if ok else 'FAILED'}" for name, ok in passed.items()), sep="\n")
    return 0 if all(passed.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
