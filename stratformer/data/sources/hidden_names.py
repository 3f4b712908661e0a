"""Paths whose every name is a hash. They tell nothing about a user's files, yet lead to them."""

import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from stratformer.data.content import is_name_hash, name_hash
from stratformer.errors import InputError
from stratformer.settings import map_leaves

_NAMELESS = re.compile(r"\.\.?|/|\w:\\|\*\*?(\.\w+)?")


def hidden_splits(splits: Mapping[str, Any]) -> dict[str, Any]:
    """A pattern is hashed like a name, and then leads nowhere. Training therefore stores the files that it matched."""

    def hidden(entry: Any, _split: str) -> Any:
        parts = (part if is_nameless(part) else name_hash(part) for part in PurePath(str(entry)).parts)
        return None if entry is None else PurePath(*parts).as_posix()

    return map_leaves(hidden, splits)


def is_nameless(part: str) -> bool:
    return bool(_NAMELESS.fullmatch(part))


class Finder:
    """Turns hidden paths below `root` back into plain ones, listing each folder once."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._names: dict[Path, dict[str, str]] = {}

    def plain(self, entry: str, split: str) -> str:
        path = PurePath()
        for part in PurePath(entry).parts:
            if is_name_hash(part):
                folder = self._root / path
                if folder not in self._names:
                    present = os.listdir(folder) if folder.is_dir() else []
                    self._names[folder] = {name_hash(name): name for name in present}
                if part not in self._names[folder]:
                    raise InputError(
                        f"{folder} lacks a file of the {split} split that the checkpoint lists, by a hash of its name. "
                        "Give the folder that it was trained on, or other scans with "
                        f"data.dataset.splits.{split}=[FILES], or data.dataset.splits=null for the folder {split}/."
                    )
                part = self._names[folder][part]
            path /= part
        return path.as_posix()
