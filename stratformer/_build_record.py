"""What a build leaves beside the libraries, so that a run can say why they are missing or out of date.

The build imports this file before any dependency is installed, so it needs nothing but the standard library.
"""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

FORMAT_VERSION = 1
FILE_NAME = "build.json"


class BuildRecord(NamedTuple):
    isas: list[str]  # the instruction sets that were built; none if switched off or failed
    switched_off: bool = False
    openmp: bool = False
    compiler: str = ""
    losses: list[str] = []  # noqa: RUF012 (never changed) what could not be built, and why
    interface: str = ""  # the digest that the libraries report
    sources: str = ""

    def write(self, folder: Path) -> None:
        partial = folder / f"{FILE_NAME}.partial"
        partial.write_text(json.dumps({"format_version": FORMAT_VERSION, **self._asdict()}, indent=1), encoding="utf-8")
        partial.replace(folder / FILE_NAME)


def read_record(folder: Path) -> BuildRecord | None:
    """The record of the last build, or None if there is no readable one."""
    try:
        fields = json.loads((folder / FILE_NAME).read_text(encoding="utf-8"))
        return BuildRecord(**fields) if fields.pop("format_version") == FORMAT_VERSION else None
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        return None


def library_name(isa: str, platform: str) -> str:
    return f"kernels_{isa}.{'dll' if platform == 'win32' else 'so'}"


def interface_digest(csrc: Path) -> str:
    """Changes when a C function or structure does, after which calling an old library could corrupt memory."""
    return _digest(list(csrc.glob("*/api.h")))


def sources_digest(csrc: Path) -> str:
    return _digest([*csrc.rglob("*.h"), *csrc.rglob("*.cpp")])


def _digest(paths: list[Path]) -> str:
    contents = (path.read_bytes().replace(b"\r\n", b"\n") for path in sorted(paths, key=Path.as_posix))
    return hashlib.sha256(b"\0".join(contents)).hexdigest()[:16]
