"""Builds the kernels: plain shared libraries with a C interface and no torch headers, one per instruction set."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from csrc.toolchain import CSRC, CompilerError, Toolchain
from stratformer._build_record import BuildRecord, interface_digest, library_name, sources_digest

_PROBE = """
#include <optional>
#include <thread>
#ifdef _OPENMP
#include <omp.h>
int workers() { return omp_get_max_threads(); }
#endif
std::optional<unsigned> cores() { return std::thread::hardware_concurrency(); }
"""


def switch(name: str) -> bool | None:
    """A build switch from the environment, or None if it is not set."""
    value = os.environ.get(name, "").strip().lower()
    if value not in ("", "0", "off", "false", "no", "1", "on", "true", "yes"):
        raise SystemExit(f"error: {name}={os.environ[name]} is neither 0 nor 1")
    return value in ("1", "on", "true", "yes") if value else None


def isas_for(platform_tag: str) -> list[str]:
    """The instruction sets worth building for a tag such as linux-x86_64, win-amd64 or macosx-11.0-arm64."""
    return ["portable", "avx2", "avx512"] if platform_tag.endswith(("x86_64", "amd64")) else ["portable"]


def build_kernels(toolchain: Toolchain, isas: list[str], scratch: Path, folder: Path, strict: bool) -> BuildRecord:
    """Build what can be built into `folder`, remove older libraries, and leave a record of what was lost.

    With `strict`, sources that do not compile raise a CompilerError and leave `folder` as it was.
    """
    libraries: list[Path] = []
    if switch("USE_CPU_KERNELS") is False:
        record = BuildRecord([], switched_off=True)
    else:
        record, libraries = _Build(toolchain, scratch, strict).run(isas)
    folder.mkdir(parents=True, exist_ok=True)
    for library in libraries:
        # A running process keeps the old file; writing over it in place would crash that process.
        partial = folder / f"{library.name}.partial"
        partial.write_bytes(library.read_bytes())
        partial.chmod(0o755)
        partial.replace(folder / library.name)
    for old in set(folder.glob("kernels_*")) - {folder / library.name for library in libraries}:
        old.unlink()
    record.write(folder)
    return record


def summary(record: BuildRecord) -> str:
    """What the build made, and what the user has to do without."""
    if record.isas:
        threads = "OpenMP" if record.openmp else "std::thread"
        return "\n".join([f"stratformer: built kernels for {', '.join(record.isas)} with {threads}", *record.losses])
    cause = "USE_CPU_KERNELS=0" if record.switched_off else "; ".join(record.losses)
    return (
        f"stratformer: the compiled CPU kernels were NOT built ({cause}).\n"
        "Everything still works, but attention on the CPU, sampling and neighbour search are many times slower.\n"
        "The Triton kernels for GPUs are not affected. `stratformer doctor` repeats this."
    )


class _Build:
    def __init__(self, toolchain: Toolchain, scratch: Path, strict: bool) -> None:
        self.toolchain, self.scratch, self.strict = toolchain, scratch, strict
        self.losses: list[str] = []
        self.interface, self.sources = interface_digest(CSRC), sources_digest(CSRC)

    def run(self, isas: list[str]) -> tuple[BuildRecord, list[Path]]:
        if not self._works([], "no working C++17 compiler"):
            return BuildRecord([], losses=self.losses), []
        openmp = [] if switch("USE_OPENMP") is False else self.toolchain.openmp_flags
        if openmp and not self._works(openmp, "the compiler has no OpenMP, so threads come from std::thread"):
            openmp = []
        libraries: dict[str, Path] = {}
        for isa in isas:
            flags = self.toolchain.isa_flags.get(isa, [])
            if flags and not self._works(flags, f"the compiler has no {isa}"):
                continue
            try:
                libraries[isa] = self._library(isa, flags, openmp)
            except CompilerError as error:
                if self.strict:
                    raise
                print(error)
                self.losses.append(f"the {isa} kernels did not compile ({_gist(error)})")
            if not libraries:
                break  # The portable library is the one that asks the processor what else it can run.
        name = self.toolchain.name
        record = BuildRecord(list(libraries), False, bool(openmp), name, self.losses, self.interface, self.sources)
        return record, list(libraries.values())

    def _works(self, flags: list[str], loss: str) -> bool:
        folder = self._folder("probe" + "".join(filter(str.isalnum, "".join(flags[-1:]))))
        try:
            probe = self.toolchain.compile(self._source("probe.cpp", _PROBE), folder, flags)
            self.toolchain.link([probe], folder / library_name("probe", sys.platform), flags)
        except CompilerError as error:
            self.losses.append(f"{loss} ({_gist(error)})")
            return False
        return True

    def _library(self, isa: str, flags: list[str], openmp: list[str]) -> Path:
        stamp = f'#include "common/api.h"\nSF_API const char* sf_interface() {{ return "{self.interface}"; }}\n'
        sources = [*sorted(CSRC.rglob("*.cpp")), self._source("interface.cpp", stamp)]
        folder = self._folder(isa)
        with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or min(8, os.cpu_count() or 1))) as pool:
            objects = list(pool.map(lambda source: self.toolchain.compile(source, folder, [*flags, *openmp]), sources))
        library = folder / library_name(isa, sys.platform)
        self.toolchain.link(objects, library, openmp)
        return library

    def _source(self, name: str, text: str) -> Path:
        path = self._folder("generated") / name
        if not path.exists() or path.read_text(encoding="utf-8") != text:
            path.write_text(text, encoding="utf-8")
        return path

    def _folder(self, name: str) -> Path:
        (self.scratch / name).mkdir(parents=True, exist_ok=True)
        return self.scratch / name


def _gist(error: CompilerError) -> str:
    lines = str(error).splitlines() or [""]
    return next((line for line in lines if "error" in line), lines[0]).strip()[:200]
