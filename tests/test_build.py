"""setup.py with each switch and with lesser compilers. Only the portable library is built, without optimisation."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from csrc.build import build_kernels, isas_for
from csrc.toolchain import GnuToolchain, MsvcToolchain
from stratformer.errors import InputError
from stratformer.ops import knn, native
from stratformer.ops.attention.backends import choose_backend
from tests.ops.attention.cases import CASES
from tests.ops.attention.oracle import run_backend, run_oracle
from tests.ops.conformance import assert_conforms
from tests.ops.libraries import libraries_in

ROOT = Path(__file__).resolve().parents[1]
CPU = torch.device("cpu")
# A compiler that refuses any argument that matches $REFUSED.
COMPILER = """#!/bin/sh
for argument; do
  case $argument in -mavx*|$REFUSED) echo "error: cannot handle $argument" >&2; exit 1;; esac
done
exec c++ "$@"
"""

needs_compiler = pytest.mark.skipif(os.name == "nt" or not shutil.which("c++"), reason="needs sh and c++")


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """Runs setup.py and returns what it printed and the libraries' folder. Builds share their object files."""
    scratch = tmp_path_factory.mktemp("build")
    compiler = scratch / "compiler"
    compiler.write_text(COMPILER)
    compiler.chmod(0o755)

    def run(into, objects="plain", status=0, **variables):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("USE_")}
        environment = inherited | {"CXX": str(compiler), "CXXFLAGS": "-O0 -Werror", "REFUSED": ""} | variables
        command = [sys.executable, "setup.py", "build_ext", "--build-lib", into, "--build-temp", scratch / objects]
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr, into / "stratformer" / "ops" / "_lib"

    return run


def assert_ops_work():
    call = CASES["windows with tables"].build(torch.float32)
    expected = (run_oracle(call, dtype, CPU) for dtype in (torch.float64, torch.float32))
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert_conforms(run_backend(call, "auto", CPU), *expected)
    finally:
        torch.set_num_threads(threads)
    xyz, offsets = torch.rand(50, 3), torch.tensor([0, 50])
    assert torch.equal(knn(xyz, offsets, xyz, offsets, 2)[0][:, 0], torch.arange(50))


def assert_falls_back(folder, reason):
    with libraries_in(folder):
        with pytest.raises(InputError, match=reason):
            choose_backend("cpu", CPU, torch.float32)
        with pytest.warns(UserWarning, match=reason):
            assert_ops_work()


@needs_compiler
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:stratformer runs its portable kernels")
@pytest.mark.parametrize(
    ("variables", "openmp"),
    [({"USE_OPENMP": "1"}, sys.platform != "darwin"), ({"USE_OPENMP": "0"}, False), ({"REFUSED": "-fopenmp"}, False)],
    ids=["with OpenMP", "without OpenMP", "compiler without OpenMP"],
)
def test_kernels_build_without_warnings_and_work(build, tmp_path, variables, openmp):
    printed, folder = build(tmp_path, "openmp" if openmp else "plain", USE_CPU_KERNELS="1", **variables)
    assert "warning:" not in printed
    assert ("has no OpenMP" in printed) == ("REFUSED" in variables and sys.platform != "darwin")
    with libraries_in(folder):
        assert native.build_record().openmp == openmp
        assert native.isa() == "portable"
        assert choose_backend("auto", CPU, torch.float32).name == "cpu"
        assert_ops_work()


@pytest.mark.parametrize("openmp", ["0", "1"])
def test_switching_the_kernels_off_removes_older_ones(build, tmp_path, openmp):
    older = tmp_path / "stratformer" / "ops" / "_lib" / "kernels_portable.so"
    older.parent.mkdir(parents=True)
    older.touch()
    printed, folder = build(tmp_path, USE_CPU_KERNELS="0", USE_OPENMP=openmp)
    assert "NOT built (USE_CPU_KERNELS=0)" in printed
    assert_falls_back(folder, "switched off at build time by USE_CPU_KERNELS=0")


@needs_compiler
@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"CXX": "no-such-compiler"}, "no working C.* compiler .no-such-compiler"),
        ({"CXX": "false"}, "no working C.* compiler"),
        ({"REFUSED": "csrc/*"}, "did not compile"),
    ],
    ids=["no compiler", "broken compiler", "sources refused"],
)
def test_a_build_without_kernels_succeeds_unless_they_were_demanded(build, tmp_path, variables, reason):
    printed, folder = build(tmp_path, "refused", **variables)
    assert "NOT built" in printed
    assert "many times slower" in printed
    assert_falls_back(folder, f"not built: .*{reason}")
    assert "Traceback" not in build(tmp_path, "refused", status=1, USE_CPU_KERNELS="1", **variables)[0]


def test_a_mistyped_switch_is_an_error(build, tmp_path):
    assert "USE_CPU_KERNELS=nope is neither 0 nor 1" in build(tmp_path, status=1, USE_CPU_KERNELS="nope")[0]


@pytest.mark.parametrize("tag", ["linux-aarch64", "macosx-11.0-arm64", "macosx-10.9-universal2", "win-arm64"])
def test_arm_gets_the_portable_library_only(tag):
    assert isas_for(tag) == ["portable"]


def test_macos_brings_no_second_openmp_runtime_and_fast_math_is_undone(monkeypatch):
    monkeypatch.setenv("CXXFLAGS", "-ffast-math")
    toolchain = GnuToolchain("darwin")
    assert toolchain.openmp_flags == []
    assert "-dynamiclib" in toolchain.link_flags
    assert toolchain.flags.index("-fno-fast-math") > toolchain.flags.index("-ffast-math")


def test_msvc_gets_its_own_flags_and_may_be_missing(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.delenv("USE_CPU_KERNELS", raising=False)
    compiler = mock.Mock()
    compiler.compile.return_value = ["file.obj"]
    compiler.link_shared_object.side_effect = lambda _, library, **options: Path(library).touch()

    def run():
        return build_kernels(MsvcToolchain(compiler), isas_for("win-amd64"), tmp_path / "temp", tmp_path / "lib", False)

    assert run().isas == ["portable", "avx2", "avx512"]
    flags = {flag for call in compiler.compile.call_args_list for flag in call.kwargs["extra_postargs"]}
    assert {"/std:c++17", "/EHsc", "/fp:precise", "/arch:AVX2", "/arch:AVX512"} <= flags
    assert all(flag.startswith("/") for flag in flags)

    compiler.compile.side_effect = RuntimeError("Microsoft Visual C++ 14.0 or greater is required")
    assert "Visual C++ 14.0" in run().losses[0]
    assert not list((tmp_path / "lib").glob("kernels_*"))
