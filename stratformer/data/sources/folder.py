"""The data set that is just files: train/, val/ and test/ below a root, in any readable format."""

import errno
import glob
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Annotated, Any

from pydantic import Field

from stratformer.data.classes import Names
from stratformer.data.content import name_hash
from stratformer.data.sources.hidden_names import Finder, is_nameless
from stratformer.data.sources.scenes import FileScene, Scene, SceneDataset, StripScene
from stratformer.errors import InputError
from stratformer.io import READABLE_SUFFIXES
from stratformer.settings import Positive, checked, require

log = logging.getLogger(__name__)

Splits = Mapping[str, Names | None] | None
Fold = Annotated[str, Field(pattern=r"^\d+/\d+$")] | None


class FolderDataset(SceneDataset):
    """Every point-cloud file in or below a split's folder is a scene, named by its path there without the extension.

    Args:
        root: The data folder.
        splits: For splits that have no folder of their name, the files, folders or glob patterns below `root`.
        columns: Names for the columns of files that have none, such as text without a header.
        fold: "2/5" deals the scans of train and val, or of a flat folder, into five folds, of which the second is val.
        val_strip: Val is this share of each training scan, cut off one end: for when there is only one.
    """

    @checked
    def __init__(
        self,
        root: Any,
        splits: Splits = None,
        columns: str | Sequence[str] | None = None,
        fold: Fold = None,
        val_strip: Annotated[Positive, Field(lt=1)] | None = None,
    ) -> None:
        self._root = None if root is None else Path(str(root)).expanduser()
        self._columns = columns
        self._splits = {split: listed for split, listed in (splits or {}).items() if listed is not None}
        self._fold, self._folds = map(int, (fold or "0/0").split("/"))
        possible = not fold or (1 <= self._fold <= self._folds and self._folds > 1)
        require(possible, f"data.dataset.fold={fold} must be one of at least two folds, such as 1/5 to 5/5.")
        require(not (fold and val_strip), "data.dataset.fold and val_strip both make a val split. Set one to null.")
        self._val_strip = val_strip

    def scenes(self, split: str) -> list[Scene]:
        if self._val_strip and split in ("train", "val") and "val" not in self._splits:
            return [StripScene(scene, self._val_strip, rest=split == "train") for scene in self._scenes("train")]
        return list(self._scenes(split))

    def _scenes(self, split: str) -> list[FileScene]:
        root = self._existing_root()
        by_name: dict[str, Path] = {}
        for path in self._files(root, split):
            base = root / split if path.is_relative_to(root / split) else root
            name = (path.relative_to(base) if path.is_relative_to(base) else Path(path.name)).with_suffix("").as_posix()
            if by_name.setdefault(name, path) != path:
                raise InputError(f"{by_name[name]} and {path} would both be the scene '{name}'. Rename or remove one.")
        return [FileScene(name, path, self._columns) for name, path in sorted(by_name.items())]

    def held_out_splits(self) -> list[str]:
        root = self._existing_root()
        has_test = self._splits["test"] if "test" in self._splits else files_below(root / "test")[0]
        return ["val", "test"] if has_test else ["val"]

    def settled(self) -> Mapping[str, Any]:
        """Lists the files of folds, which shift when scans are added, and of patterns, which cannot be hashed."""
        root = self._existing_root()
        listed_too = self._val_strip and "val" in self._splits  # Only `evaluate` may put other scans in its place.
        require(not listed_too, "data.dataset.splits.val and val_strip both make a val split. Set one to null.")
        splits = {split: list(listed) for split, listed in self._splits.items()}
        for split in dict.fromkeys(["train", "val", *splits]):
            parts = [part for entry in splits.get(split, ()) for part in PurePath(entry).parts]
            wild = [part for part in parts if glob.has_magic(part)]
            has_pattern = wild and not all(map(is_nameless, parts[parts.index(wild[0]) :]))
            if has_pattern or (self._folds and split in ("train", "val")):
                splits[split] = [_below(root, path) for path in sorted(self._files(root, split))]
        return ({"splits": splits} if splits else {}) | ({"fold": None} if self._folds else {})

    def _existing_root(self) -> Path:
        if self._root is None:
            raise InputError("data.root is not set. Add data.root=DIR, the folder that holds train/ and val/.")
        if not self._root.is_dir():
            problem = "is a file" if self._root.exists() else "does not exist"
            raise InputError(f"The data folder {self._root} {problem}. Set data.root to the one with train/ and val/.")
        return self._root

    def _files(self, root: Path, split: str) -> list[Path]:
        if not self._folds or split not in ("train", "val"):
            return self._own_files(root, split)
        present = [name for name in ("train", "val") if name in self._splits or (root / name).is_dir()]
        pool = {path for name in present for path in self._own_files(root, name)}
        if "train" not in present:
            tested = self._own_files(root, "test") if "test" in self.held_out_splits() else []
            pool |= set(_clouds_below(root, split)) - set(tested)
        require(len(pool) >= self._folds, f"{root} has {len(pool)} scans, too few for {self._folds} folds.")
        dealt = sorted(pool, key=lambda path: name_hash(_below(root, path)))
        return [path for turn, path in enumerate(dealt) if (turn % self._folds + 1 == self._fold) == (split == "val")]

    def _own_files(self, root: Path, split: str) -> list[Path]:
        if split not in self._splits:
            require(
                (root / split).is_dir(),
                f"The folder {root / split} does not exist. Put the {split} files there, list them in "
                "data.dataset.splits, or let `stratformer inspect` make a split.",
            )
            return _clouds_below(root / split, split)
        require(self._splits[split], f"The {split} split is empty: data.dataset.splits.{split} lists no files.")
        files, finder = [], Finder(root)
        for entry in (finder.plain(entry, split) for entry in self._splits[split]):
            if (path := root / entry).exists():  # a name with brackets is taken literally if such a file exists
                files += _clouds_below(path, split) if path.is_dir() else [path]
            elif matches := _clouds_matching(root, entry):
                files += matches
            else:
                raise InputError(
                    f"data.dataset.splits.{split} lists '{entry}', which matches nothing in {root} that is a scan."
                )
        return files


def _below(root: Path, path: Path) -> str:
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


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
    """Returns the point clouds and the other files, without hidden names.

    Links are followed, to each folder once and never back up. A loop of links counts as a cloud that cannot be read.
    """
    if not folder.is_dir():
        return [], []
    top = Path(os.path.realpath(folder))
    files, visited = [], {top, *top.parents}

    def is_new(path: Path) -> bool:
        count = len(visited)
        visited.add(Path(os.path.realpath(path)))
        return len(visited) > count

    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_refuse):
        by_name = sorted(folders, key=lambda name: (os.path.islink(Path(parent, name)), name))
        folders[:] = [name for name in by_name if name[0] != "." and is_new(Path(parent, name))]
        files += [Path(parent, name) for name in sorted(names) if name[0] != "."]
    clouds = {path: None for path in files if path.suffix.lower() in READABLE_SUFFIXES or _is_loop(path)}
    return list(clouds), [path for path in files if path not in clouds]


def _is_loop(path: Path) -> bool:
    try:
        path.stat()
    except OSError as error:
        return error.errno == errno.ELOOP
    return False


def _refuse(error: OSError) -> None:
    raise InputError(f"The folder {error.filename} cannot be listed: {error.strerror}.")
