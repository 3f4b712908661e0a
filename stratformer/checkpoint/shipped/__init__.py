"""The models that come with the package, whose names are valid wherever a checkpoint's path is."""

import os
from pathlib import Path

from stratformer.settings import require

NAMES = ("airborne",)


def locate_checkpoint(name: str | os.PathLike[str]) -> Path:
    """The file that a user means. A `Path` cannot spell `./airborne`, so it stands for the file if there is one."""
    path = Path(name)
    if os.fspath(name) not in NAMES or (isinstance(name, Path) and path.is_file()):
        return path
    require(
        not path.is_file(),
        f"'{name}' is a shipped model, and also a file in this folder. Write ./{name} for the file, "
        "or rename it to use the shipped model.",
    )
    return Path(__file__).with_name(f"{name}.ckpt")
