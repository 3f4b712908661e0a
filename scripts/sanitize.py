"""Run the property-based tests and the conformance suite on kernels built with AddressSanitizer and UBSan.

    python scripts/sanitize.py [pytest arguments instead of the default selection]

It needs Linux and GCC. The libraries go to build/sanitize, so the installed ones stay as they are.
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "sanitize"
SANITIZERS = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
SELECTION = ["tests/ops", "tests/layers", "-k", "(hypothesis or test_conformance) and not triton"]

# Capturing only Python's streams lets a sanitizer's report through when it ends the process.
RUN_TESTS = """
import pathlib, sys, pytest
from stratformer.ops import native
native._FOLDER = pathlib.Path(sys.argv[1])
if native.refusal():
    sys.exit(f"the sanitized kernels do not load: {native.refusal()}")
print("sanitized kernels:", *native.supported_isas())
sys.exit(pytest.main(["-q", "--capture=sys", *sys.argv[2:]]))
"""


def runtime(name: str) -> str:
    command = [os.environ.get("CXX") or "c++", f"-print-file-name={name}"]
    path = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    if not os.path.isabs(path):
        raise SystemExit(f"{command[0]} has no {name}; set CXX to a GCC with its sanitizers")
    return path


def main() -> int:
    # Python is not built with ASan, so its runtime must load first, and with it the C++ one whose throws it intercepts.
    preload = f"{runtime('libasan.so')} {runtime('libstdc++.so')}"
    flags = {"CXXFLAGS": f"-O1 -g1 -D_GLIBCXX_ASSERTIONS {SANITIZERS}", "LDFLAGS": SANITIZERS, "USE_CPU_KERNELS": "1"}
    build = [sys.executable, "setup.py", "build_ext", "--build-lib", str(BUILD), "--build-temp", "build/sanitize/temp"]
    if status := subprocess.run(build, cwd=ROOT, env=os.environ | flags).returncode:
        return status
    # Python and torch keep memory until they exit, and some tests ask for more than there is.
    options = {"ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1", "UBSAN_OPTIONS": "print_stacktrace=1"}
    tests = [sys.executable, "-c", RUN_TESTS, str(BUILD / "stratformer" / "ops" / "_lib"), *(sys.argv[1:] or SELECTION)]
    return subprocess.run(tests, cwd=ROOT, env=os.environ | options | {"LD_PRELOAD": preload}).returncode


if __name__ == "__main__":
    sys.exit(main())
