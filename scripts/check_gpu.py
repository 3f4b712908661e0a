"""Everything that needs a real GPU: the kernels' tests, a training smoke test, and the benchmarks.

    python scripts/check_gpu.py                        # all parts
    python scripts/check_gpu.py kernels                # needs only torch, NumPy, Triton and pytest, and no install
    python scripts/check_gpu.py --device cpu --small   # a rehearsal without a GPU

Every part runs even if an earlier one failed or ran out of its time; the four add up to under ten minutes. The exit
status is 0 only if all passed. The report holds all output, without the paths of your home and checkout.
"""

import argparse
import csv
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
FIGURES = ("speed/step_seconds", "speed/loader_wait_seconds", "speed/points_per_second")
PEAKS = ("memory/gpu_peak_gb", "memory/process_gb")
SECONDS = {"kernels": 220, "training": 90, "benchmarks": 160, "model": 100}


class Session:
    """Runs Python on this checkout, installed or not, and keeps what it prints."""

    def __init__(self, device: str, small: bool) -> None:
        self.device, self.small = device, small
        self.lines: list[str] = []
        self.deadline = time.monotonic() + 60

    def note(self, text: str) -> None:
        print(text, flush=True)
        self.lines.append(text.replace(str(ROOT), ".").replace(f"{Path.home()}{os.sep}", f"~{os.sep}"))

    def python(self, *arguments: str, by_name: bool = True) -> bool:
        """Whether it succeeded. The backend is asked for `by_name`, so that a fallback cannot pass for the kernel."""
        self.note(f"\n$ python {' '.join(arguments)}")
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment |= {"PYTHONUNBUFFERED": "1", "STRATFORMER_REQUIRE_BACKENDS": "triton"}
        if by_name:
            environment["STRATFORMER_BACKEND"] = "triton" if self.device == "cuda" else "cpu"
        with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
            command, seconds = [sys.executable, *arguments], self.deadline - time.monotonic()
            try:
                done = subprocess.run(command, cwd=ROOT, env=environment, stdout=output, stderr=output, timeout=seconds)
                passed, ending = done.returncode == 0, ""
            except subprocess.TimeoutExpired:
                passed, ending = False, "\nOut of time. Compiled kernels are cached: run again, or raise --patience."
            output.seek(0)
            self.note(output.read() + ending)
        return passed

    def train(self, folder: str, *overrides: str) -> bool:
        common = (
            f"trainer={'gpu' if self.device == 'cuda' else 'cpu'}",
            "logger=csv",
            "trainer.enable_progress_bar=false",
        )
        return self.python("-m", "stratformer", "train", *overrides, *common, f"run_dir={folder}")


def kernels(session: Session) -> bool:
    tests = "tests/ops/attention/test_conformance.py", "tests/ops/attention/test_triton.py", "tests/ops/convolution"
    selection = "triton and half_precision and head" if session.small else "triton and not compiles_for_each_gpu"
    # Most of the time goes into compiling, which several processes can share.
    workers = ["-n", "auto", "--maxprocesses", "8"] if importlib.util.find_spec("xdist") and not session.small else []
    return session.python("-m", "pytest", "-q", *tests, *workers, "-k", selection, by_name=False)


def training(session: Session) -> bool:
    """A few steps of the demo, then its checkpoint through `evaluate`."""
    with tempfile.TemporaryDirectory() as folder:
        rooms = ["data.dataset.train_rooms=2", "data.dataset.held_out_rooms=1"] if session.small else []
        trained = session.train(folder, "experiment=demo", f"trainer.max_steps={2 if session.small else 60}", *rooms)
        best = f"checkpoint={folder}/checkpoints/best.ckpt"
        return trained and session.python("-m", "stratformer", "evaluate", best, f"run_dir={folder}/test")


def benchmarks(session: Session) -> bool:
    """The ops alone, beside SDPA, FlexAttention, the edge list, and gathering and scattering in torch."""
    skip = [] if importlib.util.find_spec("torch_scatter") else ["scatter"]
    scripts = {"attention": ["--skip", *skip], "cross_attention": [], "patches": []}
    if session.small:
        scripts = {"attention": ["--points", "2000", "--skip", "flex", "scatter"]}
    passed = [
        session.python(f"scripts/benchmarks/{name}.py", "--device", session.device, *options)
        for name, options in scripts.items()
    ]
    return all(passed)


def model(session: Session) -> bool:
    """Step time, loader wait and memory of the S3DIS-size model, on generated rooms cropped to 80,000 voxels."""
    small = session.small
    points, steps, rooms, density = (1000, 4, 2, 200) if small else (80_000, 60, 16, 20_000)
    overrides = [
        *("data=demo", "model/backbone=s3dis", f"data.voxel_size={0.2 if small else 0.015}"),
        *(f"data.dataset.train_rooms={rooms}", "data.dataset.held_out_rooms=1", f"data.dataset.density={density}"),
        *(f"data.crop_points={points}", f"trainer.max_steps={steps}", "trainer.log_every_n_steps=1"),
    ]
    with tempfile.TemporaryDirectory() as folder:
        if not session.train(folder, *overrides):
            return False
        with next(Path(folder).rglob("metrics.csv")).open(newline="") as file:
            rows = [row for row in csv.DictReader(file) if row[FIGURES[0]]][steps // 2 :]  # The first half compiles.
    session.note("\n| S3DIS-size model | last half of the steps |\n|---|---|")
    for names, summarise in ((FIGURES, statistics.median), (PEAKS, max)):
        for name in (name for name in names if name in rows[0]):
            session.note(f"| {name}, {summarise.__name__} | {summarise([float(row[name]) for row in rows]):,.3f} |")
    return True


def main() -> int:
    parts = {part.__name__: part for part in (kernels, training, benchmarks, model)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try the script itself")
    parser.add_argument("--patience", type=float, default=1, help="a factor on each part's time limit")
    parser.add_argument("--reports", type=Path, default=Path("runs"), help="the folder for the report")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {', '.join(sorted(unknown))}; choose from {', '.join(parts)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU; rehearse with --device cpu --small")

    session, passed = Session(options.device, options.small), {}
    session.python("-m", "stratformer", "doctor", by_name=False)
    for name in options.parts or parts:
        session.deadline = time.monotonic() + options.patience * SECONDS[name]
        passed[name] = parts[name](session)
    summary = "\n".join(f"{name}: {'passed' if ok else 'FAILED'}" for name, ok in passed.items())
    options.reports.mkdir(parents=True, exist_ok=True)
    report = options.reports / time.strftime("check-gpu-%Y%m%d-%H%M%S.txt")
    report.write_text("\n".join([summary, *session.lines]), encoding="utf-8")
    print(f"\n{summary}\nThe report is {report}.")
    return 0 if all(passed.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
