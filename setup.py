"""Builds the kernels: plain shared libraries with a C interface, one per instruction set."""

import os
import platform
import subprocess
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno", "-fopenmp"]
WARNINGS = ["-Wall", "-Wextra"]
ISA_FLAGS = {
    "portable": [],
    "avx2": ["-mavx2", "-mfma"],
    "avx512": ["-mavx2", "-mfma", "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"],
}


def _is_current(obj: Path) -> bool:
    rule = obj.with_suffix(".d")
    if not (obj.exists() and rule.exists()):
        return False
    inputs = [Path(word) for word in rule.read_text().split()[1:] if word != "\\"]
    return all(path.exists() and path.stat().st_mtime < obj.stat().st_mtime for path in inputs)


class BuildKernels(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def run(self) -> None:
        for extension in self.extensions:
            isa = extension.name.rsplit("_", 1)[1]
            objects = [Path("build", isa, source).with_suffix(".o") for source in extension.sources]
            for source, obj in zip(extension.sources, objects, strict=True):
                if not _is_current(obj):
                    obj.parent.mkdir(parents=True, exist_ok=True)
                    flags = [*FLAGS, *WARNINGS, *ISA_FLAGS[isa]]
                    subprocess.run(["c++", *flags, "-Icsrc", "-MMD", "-c", source, "-o", obj], check=True)
            target = Path(self.get_ext_fullpath(extension.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            subprocess.run(["c++", "-shared", "-fopenmp", *objects, "-o", f"{target}.tmp"], check=True)
            os.replace(f"{target}.tmp", target)


isas = list(ISA_FLAGS) if platform.machine().lower() in ("x86_64", "amd64") else ["portable"]
sources = sorted(path.as_posix() for path in Path("csrc").rglob("*.cpp"))
setup(
    packages=[*find_packages(include=["stratformer*"]), "stratformer.configs"],
    package_dir={"stratformer.configs": "configs"},
    package_data={"": ["*.yaml", "**/*.yaml", "**/*.html", "**/*.js", "**/*.css", "py.typed"]},
    ext_modules=[Extension(f"stratformer.ops._lib.kernels_{isa}", sources) for isa in isas],
    cmdclass={"build_ext": BuildKernels},
)
