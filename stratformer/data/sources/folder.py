"""The data set that is just files: train/, val/ and test/ below a root, in any readable format."""

from __future__ import annotations

import glob
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from stratformer.data.sources.scenes import FileScene, Scene, SceneDataset
from stratformer.errors import InputError
from stratformer.io import READABLE_SUFFIXES

log = logging.getLogger(__name__)


class FolderDataset(SceneDataset):
    """Every point-cloud file in or below a split's folder is a scene, named by its path there without the extension.

    Args:
        root: The data folder.
        splits: For splits that have no folder of their name, the files, folders or glob patterns below ``root``.
        columns: Names for the columns of files that have none, such as text without a header.
    """

    def __init__(
        self,
        root: str | Path | None,
        splits: Mapping[str, Sequence[str] | str] | None = None,
        columns: str | Sequence[str] | None = None,
    ) -> None:
        if splits is not None and not isinstance(splits, Mapping):
            raise InputError(f"data.dataset.splits must look like {{train: [a.laz], val: [b.laz]}}, not {splits!r}.")
        self._root = None if root is None else Path(root).expanduser()
        self._columns = columns
        self._splits = {
            split: [str(entry) for entry in (listed if isinstance(listed, (list, tuple)) else [listed])]
            for split, listed in (splits or {}).items()
            if listed is not None
        }

    def scenes(self, split: str) -> list[Scene]:
        root = self._existing_root()
        by_name: dict[str, Path] = {}
        for path in self._listed_files(root, split) if split in self._splits else self._folder_files(root, split):
            base = root / split if path.is_relative_to(root / split) else root
            name = (path.relative_to(base) if path.is_relative_to(base) else Path(path.name)).with_suffix("").as_posix()
            if by_name.setdefault(name, path) != path:
                raise InputError(f"{by_name[name]} and {path} would both be the scene '{name}'. Rename or remove one.")
        return [FileScene(name, path, self._columns) for name, path in sorted(by_name.items())]

    def held_out_splits(self) -> list[str]:
        root = self._existing_root()
        has_test = self._splits["test"] if "test" in self._splits else files_below(root / "test")[0]
        return ["val", "test"] if has_test else ["val"]

    def _existing_root(self) -> Path:
        if self._root is None:
            raise InputError("data.root is not set. Add data.root=DIR, the folder that holds train/ and val/.")
        if not self._root.is_dir():
            problem = "is a file" if self._root.exists() else "does not exist"
            raise InputError(f"The data folder {self._root} {problem}. Set data.root to the one with train/ and val/.")
        return self._root

    def _folder_files(self, root: Path, split: str) -> list[Path]:
        if not (root / split).is_dir():
            raise InputError(
                f"The folder {root / split} does not exist. Put the {split} files there, list them in "
                "data.dataset.splits, or let `stratformer inspect` make a split."
            )
        return _clouds_below(root / split, split)

    def _listed_files(self, root: Path, split: str) -> list[Path]:
        if not self._splits[split]:
            raise InputError(f"The {split} split is empty: data.dataset.splits.{split} lists no files.")
        files = []
        for entry in self._splits[split]:
            if (path := root / entry).exists():  # a name with brackets is taken literally if such a file exists
                files += _clouds_below(path, split) if path.is_dir() else [path]
            elif matches := _clouds_matching(root, entry):
                files += matches
            else:
                raise InputError(
                    f"data.dataset.splits.{split} lists '{entry}', which matches nothing in {root} that is a scan."
                )
        return files


def _clouds_matching(root: Path, pattern: str) -> list[Path]:
    """Like a folder, a pattern passes over the files that accompany scans, such as .lax and .prj."""
    clouds = []
    for path in (root / match for match in glob.glob(pattern, root_dir=root, recursive=True)):
        if path.is_dir():
            clouds += files_below(path)[0]
        elif path.suffix.lower() in READABLE_SUFFIXES:
            clouds.append(path)
    return clouds


def _clouds_below(folder: Path, split: str) -> list[Path]:
    clouds, others = files_below(folder)
    if not clouds:
        found = f"only files such as {others[0].name}" if others else "no files"
        raise InputError(
            f"The {split} split is empty: {folder} holds {found}. Add scans ({', '.join(sorted(READABLE_SUFFIXES))})."
        )
    if others:
        log.info(
            "Passing over %d file(s) in %s that are not point clouds, such as %s", len(others), folder, others[0].name
        )
    return clouds


def files_below(folder: Path) -> tuple[list[Path], list[Path]]:
    """Returns the point clouds and the other files. Follows links, each folder once, and leaves out hidden names."""
    if not folder.is_dir():
        return [], []
    files, visited = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_refuse):
        visited.add(os.path.realpath(parent))
        folders[:] = sorted(
            name for name in folders if name[0] != "." and os.path.realpath(Path(parent, name)) not in visited
        )
        files += [Path(parent, name) for name in sorted(names) if name[0] != "."]
    clouds = [path for path in files if path.suffix.lower() in READABLE_SUFFIXES]
    return clouds, [path for path in files if path.suffix.lower() not in READABLE_SUFFIXES]


def _refuse(error: OSError) -> None:
    raise InputError(f"The folder {error.filename} cannot be listed: {error.strerror}.")
