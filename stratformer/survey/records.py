"""The record kept beside each output: what it was made from, and by what it can be recognised.

A record is written before its output is replaced and again after, so a run may be killed at any moment, and two runs
may share a folder, without any lock. It holds relative paths only.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import field
from pathlib import Path
from typing import Any, TypeVar

from stratformer._files import stamp_of, write_text
from stratformer.errors import InputError
from stratformer.settings import settings

HIDDEN = ".stratformer"
VERSION = 1
FOREIGN, EDITED = "stratformer has no record of writing it", "it has been changed since stratformer wrote it"

_T = TypeVar("_T")


@settings()
class Fingerprint:
    """A file's content. While its size and times are `stamp`, it need not be read again."""

    sha256: str
    stamp: tuple[int, ...] = ()

    @classmethod
    def of(cls, path: Path, *known: Fingerprint | None) -> Fingerprint:
        stamp = stamp_of(path)
        if same := next((old for old in known if old and old.stamp == stamp), None):
            return same
        content = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                content.update(block)
        return cls(content.hexdigest(), stamp)

    def matches(self, path: Path) -> bool:
        return Fingerprint.of(path, self).sha256 == self.sha256


@settings()
class Summary:
    """An output's `FileSummary`. Each entry of `classes` has a code, a name and its number of points."""

    points: int
    unlabelled: int
    classes: list[dict[str, Any]]
    doubt: float
    bounds: list[list[float]] | None
    lenders: list[str]


@settings()
class Record:
    """All that is known about one output.

    Attributes:
        files: by name, the output and its products as we left them. None while one is being replaced.
        source, input: the input's path and content. Where it was overwritten, that is its content before.
        recipe: the model's hash, and every option that can change the output.
        neighbours, lenders: the sorted hashes of the files that could lend a margin, and of those that did.
        products: the settings that the products were made with, and a hash of the labels that they were made from.
            Of a table: a hash of this entry of each output that it lists.
        run: tells a worker that it repeats the work of one that died before it could answer.
        error: why the last attempt failed.
    """

    files: dict[str, Fingerprint | None] = field(default_factory=dict)
    source: str | None = None
    input: Fingerprint | None = None
    recipe: dict[str, Any] | None = None
    neighbours: list[str] = field(default_factory=list)
    summary: Summary | None = None
    products: dict[str, Any] | None = None
    run: str | None = None
    error: str | None = None
    lenders: list[str] | None = None

    @classmethod
    def of(cls, output: Path) -> Record:
        """An empty one if there is none."""
        return load(cls, hidden(output)) or cls()

    def save(self, output: Path) -> None:
        store(hidden(output), self)

    def why_not_ours(self, path: Path) -> str | None:
        """Why a file must not be replaced unasked. None if it is as we left it, or does not exist."""
        if not os.path.lexists(path):
            return None
        if path.name not in self.files:
            return FOREIGN
        return None if (ours := self.files[path.name]) is None or ours.matches(path) else EDITED

    def why_stale(self, output: Path, source: Path, recipe: Any, neighbours: Sequence[str]) -> str | None:
        """Why an output that is ours is not finished. An input that has gone, say into an archive, is no reason."""
        if not (self.recipe and self.input and self.files.get(output.name) and output.exists()):
            return "it was not finished"
        if changed := [name for name in {**self.recipe, **recipe} if self.recipe.get(name) != recipe.get(name)]:
            return f"it was made with another {', '.join(changed)}"
        if source.exists() and not source.samefile(output) and not self.input.matches(source):
            return "its input has changed"
        return "its neighbours have changed" if set(neighbours) != set(self.neighbours) else None


@settings()
class ObjectScores:
    """The score of each `pred_instance` of an output. They are many, so they are kept apart from its record."""

    scores: list[float]


def hidden(output: Path, part: str = "") -> Path:
    """Where an output's record is kept, or a `part` of it such as ".objects"."""
    return output.parent / HIDDEN / f"{output.name}{part}.json"


def identity(path: Path, known: Fingerprint | None = None) -> str:
    """The hash of a scan, which labelling it does not change."""
    record = Record.of(path)
    ours = record.files.get(path.name)
    content = Fingerprint.of(path, known, ours).sha256
    return record.input.sha256 if record.input and ours and ours.sha256 == content else content


def relative(path: Path, folder: Path) -> str:
    """`path` as seen from `folder`, so that the two can move together."""
    target = os.path.join(os.path.realpath(path.parent), path.name)
    with suppress(ValueError):  # Windows drives share no folder.
        target = os.path.relpath(target, os.path.realpath(folder))
    return target.replace(os.sep, "/")


def located(name: str, folder: Path) -> Path:
    """The inverse of `relative`."""
    return Path(os.path.normpath(os.path.join(os.path.realpath(folder), name)))


def store(path: Path, content: Any) -> None:
    write_text(path, json.dumps({"version": VERSION, **vars(content)}, default=vars))


def load(kind: type[_T], path: Path) -> _T | None:
    """None if the file is missing or damaged: its work is then not known to be done."""
    try:
        content = json.loads(path.read_bytes())
        if (version := content.pop("version")) <= VERSION:
            return kind(**content)
    except (AttributeError, KeyError, OSError, TypeError, ValueError):
        return None
    raise InputError(f"{path} has version {version}, but this stratformer reads up to {VERSION}. Upgrade stratformer.")
