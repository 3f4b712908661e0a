"""What identifies a run, and the check that a resumed command continues the same one."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stratformer.checkpoint.format import read_checkpoint_file
from stratformer.errors import InputError
from stratformer.training.settings import Config

KEY = "training"
FORMAT_VERSION = 1

# These change where and how fast a run goes, but not what it learns. All paths are among them.
_FREE_TO_CHANGE = (
    *("run_dir", "resume", "init_from", "checkpoint_every_steps", "compile", "threads", "loader", "logger"),
    *("callbacks", "data.root", "data.cache_dir", "model.backbone.activation_checkpointing"),
    *("validation.every_steps", "validation.every_epochs", "trainer.log_every_n_steps", "trainer.enable_progress_bar"),
    *("trainer.devices", "trainer.num_nodes", "trainer.max_time", "trainer.profiler"),
)


def run_identity(config: Config, ranks: int, data: Mapping[str, Any]) -> dict[str, Any]:
    """Return, by name, everything that decides the course of a run. `data` summarises the files' content."""
    settings = {
        key: value
        for key, value in _flatten(config).items()
        if not any(f"{key}.".startswith(f"{free}.") for free in _FREE_TO_CHANGE)
    }
    identity: dict[str, Any] = json.loads(json.dumps({**settings, "number of ranks": ranks, **data}))
    return identity


def read_resumable(path: Path, identity: Mapping[str, Any]) -> dict[str, Any]:
    """Read the checkpoint that a run with `identity` continues from, or say what differs."""
    content = read_checkpoint_file(path)
    state = content.get(KEY)
    if not isinstance(state, dict):
        raise InputError(f"{path} holds no training state. To start from its weights, use init_from= instead.")
    if state["format_version"] > FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer stratformer. Upgrade to resume it.")
    before = state["identity"]
    differences = [
        f"  {key}: was {_show(before.get(key))}, is now {_show(identity.get(key))}"
        for key in {**before, **identity}
        if before.get(key) != identity.get(key)
    ]
    if differences:
        raise InputError(
            f"Cannot resume {path}, because the run would change:\n" + "\n".join(differences) + "\n"
            "Restore these, or start a new run_dir from its weights with init_from=."
        )
    return content


def _show(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _flatten(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in node.items():
        nested = isinstance(value, Mapping) and value
        flat.update(_flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value})
    return flat
