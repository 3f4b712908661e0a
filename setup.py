"""Hooks the build of the kernels (csrc/build.py) into setuptools. The project itself is described in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parent))

from csrc.build import build_kernels, isas_for, summary, switch
from csrc.toolchain import CompilerError, GnuToolchain, MsvcToolchain, Toolchain

LIBRARIES = Path("stratformer", "ops", "_lib")


class BuildKernels(build_ext):
    """An install succeeds with whatever could be built, unless USE_CPU_KERNELS=1 insists on the kernels."""

    def run(self) -> None:
        required = switch("USE_CPU_KERNELS") is True
        developing = bool(self.inplace) and not self.editable_mode
        scratch = Path(self.build_temp)
        try:
            record = build_kernels(
                _toolchain(), isas_for(self.plat_name), scratch, self._folder(), required or developing
            )
        except CompilerError as error:
            raise SystemExit(str(error)) from None
        if required and not record.isas:
            raise SystemExit(f"error: USE_CPU_KERNELS=1, but there is {'; '.join(record.losses)}")
        if self.verbose or record.losses or not record.isas:
            print(summary(record), file=sys.stderr)

    def get_outputs(self) -> list[str]:
        return [str(Path(self.build_lib, LIBRARIES, path.name)) for path in sorted(self._folder().glob("*"))]

    def get_output_mapping(self) -> dict[str, str]:
        return {output: str(LIBRARIES / Path(output).name) for output in self.get_outputs()} if self.inplace else {}

    def _folder(self) -> Path:
        return LIBRARIES if self.inplace else Path(self.build_lib, LIBRARIES)


def _toolchain() -> Toolchain:
    if sys.platform != "win32":
        return GnuToolchain(sys.platform)
    from setuptools._distutils.ccompiler import new_compiler

    return MsvcToolchain(new_compiler(compiler="msvc", force=True))


# As an extension's sources these files reach the source archive, and the wheel is marked as platform-specific.
sources = sorted(path.as_posix() for suffix in ("cpp", "h", "py") for path in Path("csrc").rglob(f"*.{suffix}"))
config_groups = [f"stratformer.configs.{group}" for group in find_namespace_packages("configs")]
setup(
    packages=[
        *find_namespace_packages(include=["stratformer*"], exclude=["*._lib"]),
        "stratformer.configs",
        *config_groups,
    ],
    package_dir={"stratformer.configs": "configs"},
    package_data={"": ["*.yaml", "**/*.yaml", "**/*.html", "**/*.js", "**/*.css", "**/*.ckpt", "py.typed"]},
    ext_modules=[Extension("stratformer.ops._lib.kernels", sources)],
    cmdclass={"build_ext": BuildKernels},
)
