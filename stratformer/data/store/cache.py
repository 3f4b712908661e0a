"""A folder of things derived from scenes, each built once, by one process, and visible only when complete."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import platformdirs
from filelock import FileLock, Timeout
from tqdm.contrib.concurrent import thread_map

from stratformer._files import digest, stamp_of, write_text
from stratformer.data.sources.scenes import Scene
from stratformer.errors import InputError
from stratformer.launch import cores

CACHE_VERSION = 1
_UNCACHED_BYTES = 32 << 20
_MAX_THREADS = 4  # each needs a few hundred MB
_MANIFEST, _ORIGIN = "manifest.json", "origin.json"

Result = TypeVar("Result")


class Cache:
    """Entries are folders ``<root>/v1/<scene>-<hash of its path and the settings>/<hash of the sources' state>``.

    Attributes:
        persistent: False if the folder is about to be deleted, so that readers must keep what they need in memory.
    """

    def __init__(self, root: Path, settings: Any, persistent: bool = True) -> None:
        self._folder = root / f"v{CACHE_VERSION}"
        self._settings = settings
        self.persistent = persistent

    def entry(
        self, scene: Scene, purpose: Any, build: Callable[[Path], None], upgrade: Callable[[Path], bool] | None = None
    ) -> Path:
        """Returns the folder that `build` has filled for this scene and purpose, now or in an earlier run.

        Args:
            upgrade: completes an entry from before they named their sources, or says that it must be rebuilt.
        """
        paths = [os.path.realpath(source) for source in scene.sources]
        label = re.sub(r"[^A-Za-z0-9]+", "_", scene.name)[-32:]
        home = self._folder / f"{label}-{digest([scene.name, scene.variant, paths, purpose, self._settings])}"
        entry = home / digest(_stamps(paths))
        if not (_is_complete(entry) and (entry / _ORIGIN).exists()):
            self._folder.mkdir(parents=True, exist_ok=True)
            with FileLock(home.with_suffix(".lock")):
                # Another rank may have built it while this one waited.
                if not (_is_complete(entry) and ((entry / _ORIGIN).exists() or (upgrade and upgrade(entry)))):
                    _build(scene, entry, build)
                write_text(entry / _ORIGIN, json.dumps({"format_version": 1, "sources": paths}))
        return entry

    def map(self, function: Callable[[Scene], Result], scenes: Sequence[Scene], title: str) -> list[Result]:
        """Applies ``function`` to all scenes in parallel, with a progress bar. Stops at the first bad scene."""
        # Threads suffice: decompression, NumPy and file access release the interpreter lock.
        work, threads = partial(self._naming_failures, function), min(_MAX_THREADS, cores())
        return thread_map(work, scenes, max_workers=threads, desc=title, unit="scene", disable=not self.persistent)

    def _naming_failures(self, function: Callable[[Scene], Result], scene: Scene) -> Result:
        try:
            return function(scene)
        except InputError:
            raise
        except OSError as error:
            raise InputError(
                f"{scene.location} could not be prepared in {self._folder}: {error}. "
                "If that folder is full or read-only, choose another with data.cache_dir."
            ) from error
        except Exception as error:
            raise RuntimeError(f"{scene.location} could not be prepared: {error!r}") from error


@contextmanager
def open_cache(scenes: Sequence[Scene], settings: Any, cache_dir: str | None) -> Iterator[Cache]:
    """Yields the cache at ``cache_dir``; without one, the user's cache, or a temporary one if the scenes are small."""
    size = sum(size for scene in scenes for size, *_ in _stamps(scene.sources))
    if cache_dir is not None or size > _UNCACHED_BYTES:
        yield Cache(cache_folder(cache_dir), settings)
    else:
        with tempfile.TemporaryDirectory(prefix="stratformer-") as folder:
            yield Cache(Path(folder), settings, persistent=False)


def cache_folder(cache_dir: Any = None) -> Path:
    if cache_dir is None:
        return platformdirs.user_cache_path("stratformer", appauthor=False)
    return Path(str(cache_dir)).expanduser().absolute()


class Entry(NamedTuple):
    """A prepared copy. `state` is "current", "stale" (its scan changed or has gone) or "unknown" (it names none)."""

    folder: Path
    size: int
    state: str
    source: str

    def remove(self) -> bool:
        """False if the copy is being written."""
        try:
            with FileLock(self.folder.parent.with_suffix(".lock"), timeout=0):
                shutil.rmtree(self.folder)
                if not any(self.folder.parent.iterdir()):
                    self.folder.parent.rmdir()
        except Timeout:
            return False
        return True


def list_entries(root: Path) -> Iterator[Entry]:
    """The copies in a cache folder, known by their names' form, so that nothing else in there is ever removed."""
    for folder in sorted(root.glob(f"v{CACHE_VERSION}/*/*")):
        if not re.fullmatch(r"\w*-[0-9a-f]{16}/[0-9a-f]{16}(\.partial)?", f"{folder.parent.name}/{folder.name}"):
            continue
        sources, state = [], "unknown" if _is_complete(folder) else "stale"
        with suppress(OSError, ValueError, KeyError):
            sources, state = json.loads((folder / _ORIGIN).read_bytes())["sources"], "stale"
            state = "current" if _is_complete(folder) and digest(_stamps(sources)) == folder.name else "stale"
        size = sum(file.stat().st_size for file in folder.glob("*"))
        yield Entry(folder, size, state, sources[0] if sources else folder.parent.name[:-17])


def _build(scene: Scene, entry: Path, build: Callable[[Path], None]) -> None:
    if entry.parent.exists():  # stale entries, and whatever a killed process left
        shutil.rmtree(entry.parent)
    draft = entry.with_suffix(".partial")
    draft.mkdir(parents=True)
    try:
        build(draft)
        if digest(_stamps(scene.sources)) != entry.name:
            raise InputError(f"{scene.location} changed while it was being read. Run again when it is complete.")
        sizes = {file.name: file.stat().st_size for file in draft.iterdir()}
        (draft / _MANIFEST).write_text(json.dumps(sizes), encoding="utf-8")
        for file in draft.iterdir():
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
        draft.rename(entry)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _is_complete(entry: Path) -> bool:
    try:
        sizes = json.loads((entry / _MANIFEST).read_text(encoding="utf-8"))
        return all((entry / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def _stamps(sources: Sequence[str | Path]) -> list[tuple[int, ...]]:
    try:
        return list(map(stamp_of, sources))
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from error
