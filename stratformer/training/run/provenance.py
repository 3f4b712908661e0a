"""The facts needed to repeat a run: which code ran, on which libraries."""

import json
import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import stratformer

_LIBRARIES = ("torch", "lightning", "numpy", "scipy", "hydra-core", "triton")


def provenance() -> dict[str, Any]:
    """Return the commit of stratformer (None if unknown, `-dirty` with local changes) and the versions in use."""
    versions = {"stratformer": stratformer.__version__, "python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return {"commit": _checkout_commit() or _installed_commit(), "versions": versions, "system": platform.platform()}


def _checkout_commit() -> str | None:
    root = Path(stratformer.__file__).parents[1]
    if (root / ".git").exists():
        command = ["git", "--no-optional-locks", "-C", str(root)]
        with suppress(OSError, subprocess.SubprocessError):
            commit, changes = (
                subprocess.run([*command, *query], capture_output=True, check=True, timeout=10).stdout
                for query in (["rev-parse", "HEAD"], ["status", "--porcelain", "--untracked-files=no"])
            )
            return commit.decode().strip() + ("-dirty" if changes else "")
    return None


def _installed_commit() -> str | None:
    """pip notes the commit when it installs from a git URL."""
    with suppress(metadata.PackageNotFoundError, KeyError):
        origin = metadata.distribution("stratformer").read_text("direct_url.json")
        return str(json.loads(origin or "{}")["vcs_info"]["commit_id"])
    return None
