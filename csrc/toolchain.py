"""Compiler command lines for each system. Nothing here depends on the processor that runs the build."""

import os
import shlex
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

CSRC = Path("csrc")  # Builds run in the project's root.


class CompilerError(Exception):
    """A compiler or linker is missing or said no."""


class Toolchain(ABC):
    name: str
    flags: list[str]
    isa_flags: dict[str, list[str]]
    openmp_flags: list[str]  # empty where torch's OpenMP runtime cannot be shared; threads then come from std::thread

    @abstractmethod
    def compile(self, source: Path, folder: Path, flags: list[str]) -> Path:
        """Compile into `folder`, with `flags` after the standard ones, and return the object file."""

    @abstractmethod
    def link(self, objects: Sequence[Path], library: Path, flags: list[str]) -> None:
        """Link a shared library."""


class GnuToolchain(Toolchain):
    """GCC and Clang. CXX, CXXFLAGS and LDFLAGS are honoured; the flags that Python was built with are not."""

    def __init__(self, platform: str) -> None:
        self.command = shlex.split(os.environ.get("CXX") or "c++")
        self.name = shlex.join(self.command)
        common = ["-std=c++17", "-O3", "-fPIC", "-pthread", "-fvisibility=hidden", "-Wall", "-Wextra"]
        # Position bins must round as written, so these come after the user's flags.
        exact = ["-fno-fast-math", "-ffp-contract=off", "-fno-math-errno"]
        self.flags = [*common, *shlex.split(os.environ.get("CXXFLAGS", "")), *exact]
        avx2 = ["-mavx2", "-mfma"]
        self.isa_flags = {"avx2": avx2, "avx512": [*avx2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]}
        self.openmp_flags = [] if platform == "darwin" else ["-fopenmp"]
        kind = "-dynamiclib" if platform == "darwin" else "-shared"
        self.link_flags = [kind, "-pthread", *shlex.split(os.environ.get("LDFLAGS", ""))]

    def compile(self, source: Path, folder: Path, flags: list[str]) -> Path:
        target = folder / f"{source.parent.name}_{source.stem}.o"
        arguments = [*self.flags, *flags, f"-I{CSRC}", "-MMD", "-c", str(source), "-o", str(target)]
        stamp, command = target.with_suffix(".command"), shlex.join([*self.command, *arguments])
        if not (stamp.exists() and stamp.read_text(encoding="utf-8") == command and _is_current(target)):
            stamp.unlink(missing_ok=True)
            self._run(arguments)
            stamp.write_text(command, encoding="utf-8")
        return target

    def link(self, objects: Sequence[Path], library: Path, flags: list[str]) -> None:
        self._run([*map(str, objects), *self.link_flags, *flags, "-o", str(library)])

    def _run(self, arguments: list[str]) -> None:
        try:
            done = subprocess.run([*self.command, *arguments], capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise CompilerError(f"{self.name}: {error.strerror}") from error
        output = (done.stdout + done.stderr).strip()
        if done.returncode:
            raise CompilerError(output or f"{self.name} ended with status {done.returncode}")
        if output:
            print(output, flush=True)


class MsvcToolchain(Toolchain):
    """Visual C++, through the compiler object of setuptools, which knows where it is installed."""

    def __init__(self, compiler: Any) -> None:
        self.compiler, self.name = compiler, "MSVC"
        # No /GL: optimising across files at link time is slow and gains nothing here.
        self.flags = ["/std:c++17", "/O2", "/EHsc", "/fp:precise", "/permissive-", "/utf-8", "/bigobj", "/GL-"]
        self.isa_flags = {"avx2": ["/arch:AVX2"], "avx512": ["/arch:AVX512"]}
        self.openmp_flags = []

    def compile(self, source: Path, folder: Path, flags: list[str]) -> Path:
        options = {"output_dir": str(folder), "include_dirs": [str(CSRC)], "extra_postargs": [*self.flags, *flags]}
        return Path(self._call("compile", [str(source)], **options)[0])

    def link(self, objects: Sequence[Path], library: Path, flags: list[str]) -> None:
        self._call("link_shared_object", list(map(str, objects)), str(library), target_lang="c++")

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        try:
            return getattr(self.compiler, method)(*arguments, **options)
        except Exception as error:  # The error types differ between releases of setuptools.
            raise CompilerError(str(error)) from error


def _is_current(target: Path) -> bool:
    """Whether an object file is newer than every file in the make rule that the compiler wrote beside it."""
    rule = target.with_suffix(".d")
    if not (target.exists() and rule.exists()):
        return False
    inputs = [Path(word) for word in rule.read_text(encoding="utf-8").split()[1:] if word != "\\"]
    return all(path.exists() and path.stat().st_mtime < target.stat().st_mtime for path in inputs)
