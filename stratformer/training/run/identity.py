"""What identifies a run, in a form that a checkpoint may hold: without a path or the name of a file."""

import hashlib
import json
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from stratformer.settings import flatten, map_leaves
from stratformer.training.settings import Config

# These change where and how fast a run goes, but not what it learns.
_FREE_TO_CHANGE = (
    *("run_dir", "resume", "init_from", "allow_import", "compile", "threads", "loader", "logger", "callbacks"),
    *("config_version", "checkpoint_every_steps", "checkpoint_every_minutes", "*.activation_checkpointing"),
    "finetuning",  # a resumed run keeps what it started with
    *("data.root", "data.cache_dir", "data.dataset.splits", "validation.every_steps", "validation.every_epochs"),
    *("trainer.val_check_interval", "trainer.check_val_every_n_epoch", "trainer.log_every_n_steps"),
    *("trainer.enable_progress_bar", "trainer.devices", "trainer.num_nodes", "trainer.max_time", "trainer.profiler"),
)
_LIKE_A_PATH = re.compile(r"[/\\]|\.[A-Za-z]\w*$")
_NAMING_FILES = ("data.dataset.", "data.recode")


def public_settings(config: Config) -> dict[str, Any]:
    """Return, by dotted name, the settings that decide the course of a run. Text that may name a file is hashed."""
    return {
        key: map_leaves(_masked, value, key)
        for key, value in json.loads(json.dumps(flatten(config), default=str)).items()
        if not any(fnmatchcase(f"{key}.", f"{free}.*") for free in _FREE_TO_CHANGE)
    }


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [
        f"  {key}: was {_show(before.get(key))}, is now {_show(now.get(key))}"
        for key in {**before, **now}
        if before.get(key) != now.get(key)
    ]


def _masked(value: Any, key: str) -> Any:
    always = key.startswith(_NAMING_FILES) and key != "data.dataset.kind"
    if isinstance(value, str) and not key.endswith("_target_") and (always or _LIKE_A_PATH.search(value)):
        return f"sha256:{hashlib.sha256(ascii(value).encode()).hexdigest()[:16]}"
    return value


def _show(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
