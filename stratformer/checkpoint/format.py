"""The checkpoint format: a model, and all that is needed to apply it.

A checkpoint is a `torch.save` of plain containers and tensors. Our part lies under one key, so that a training
run can keep its own state in the same file. It is read weights-only, and no name in it is imported without consent.
"""

from __future__ import annotations

import hashlib
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stratformer._files import atomic_path
from stratformer.checkpoint.migrations import MIGRATIONS
from stratformer.checkpoint.settings import InstanceSettings, Tiling
from stratformer.checkpoint.shipped import locate_checkpoint
from stratformer.data.classes import ClassMap
from stratformer.data.preprocessing import Preprocessing
from stratformer.data.sources import stored_description
from stratformer.data.sources.files import numpy_allowed
from stratformer.errors import InputError
from stratformer.models.building import KINDS
from stratformer.models.panoptic import PanopticSegmenter
from stratformer.models.semantic import SemanticSegmenter
from stratformer.settings import map_leaves, require
from stratformer.slots import require_consent

FORMAT_VERSION = 2
_KEY = "stratformer"
_PLAIN_PARTS = ("dataset", "statistics", "instances", "evaluation", "run", "trained_on", "lineage", "scores")

Model = SemanticSegmenter


@dataclass
class Checkpoint:
    """A model with its preprocessing, classes and settings.

    Attributes:
        model: the bare model, without a DDP or compile wrapper.
        dataset: the description that `open_dataset` takes; it holds no root folder. Files' names are stored as hashes.
        statistics: of the training data: `spacing`, `extent` and others. None for imported weights.
        instances: the arguments of `InstanceSettings`.
        evaluation: the arguments of `EvaluationSettings`.
        run: facts about the training run, such as seed, commit and W&B group.
        trained_on: content hashes of the scenes that the model and its ancestors were trained on.
        lineage: the `name` and `sha256` of the checkpoint that it was tuned from, then of that one's ancestors.
        scores: the validation scores of these weights.
    """

    model: Model
    preprocessing: Preprocessing
    classes: ClassMap
    tiling: Tiling = field(default_factory=Tiling)
    dataset: dict[str, Any] = field(default_factory=lambda: {"kind": "folder"})
    statistics: dict[str, Any] | None = None
    instances: dict[str, Any] = field(default_factory=dict)
    evaluation: dict[str, Any] = field(default_factory=dict)
    run: dict[str, Any] = field(default_factory=dict)
    trained_on: list[str] = field(default_factory=list)
    lineage: list[dict[str, str]] = field(default_factory=list)
    scores: dict[str, float | None] = field(default_factory=dict)

    @property
    def is_panoptic(self) -> bool:
        return isinstance(self.model, PanopticSegmenter)

    def to_dict(self) -> dict[str, Any]:
        """Our part of the file. The weights share their storage with the model, so storing both costs nothing."""
        kinds = [kind for kind, model_class in KINDS.items() if type(self.model) is model_class]
        require(kinds, f"A checkpoint cannot hold a {type(self.model).__name__}. Make your network a backbone.")
        description = {
            "format_version": FORMAT_VERSION,
            "model": {"kind": kinds[0], "arguments": self.model.arguments},
            "preprocessing": self.preprocessing.to_dict(),
            "classes": self.classes.to_dict(),
            "tiling": asdict(self.tiling),
            **{part: getattr(self, part) for part in _PLAIN_PARTS},
            "dataset": stored_description(self.dataset),
            # With the defaults written out, a later change of a default does not change an old model's results.
            "instances": asdict(InstanceSettings(**self.instances)) if self.is_panoptic else {},
        }
        return {_KEY: {**map_leaves(_storable, description, "checkpoint"), "weights": dict(self.model.state_dict())}}

    def save(self, path: str | Path) -> None:
        """Write a file without any training state."""
        write_checkpoint_file(path, self.to_dict())

    @classmethod
    def load(cls, path: str | Path, allow_import: bool = False) -> Checkpoint:
        """Read a file; the model comes back on the CPU, in evaluation mode.

        Args:
            allow_import: import the user's own classes that the model names. That runs their modules' code.
        """
        content = read_description(path, allow_import)
        with naming(path):
            return cls(
                _restore_model(content["model"], content["weights"]),
                Preprocessing.from_dict(content["preprocessing"]),
                ClassMap.from_dict(content["classes"]),
                Tiling(**content["tiling"]),
                **{part: content[part] for part in _PLAIN_PARTS},
            )


def load_model(path: str | Path, allow_import: bool = False) -> Model:
    """A checkpoint's network, on the CPU and in evaluation mode: `model(PointBatch)` gives its output."""
    return Checkpoint.load(path, allow_import).model


def read_description(path: str | Path, allow_import: bool = False) -> dict[str, Any]:
    """Our part of a file as plain data, which has passed the import gate.

    Only scoring builds the metrics under "evaluation", so it asks for consent to those itself.
    """
    content: dict[str, Any] = read_checkpoint_file(path)[_KEY]
    with naming(path):
        require_consent({**content, "evaluation": None}, allow_import)
    return content


def read_checkpoint_file(path: str | Path) -> dict[str, Any]:
    """The whole file, training state included, on the CPU and in the current version of the format."""
    content = _read_weights_only(locate_checkpoint(path))
    ours = content.get(_KEY) if isinstance(content, dict) else None
    version = ours.get("format_version") if isinstance(ours, dict) else None
    if not isinstance(version, int) or version < 1:
        raise _foreign(Path(path), "it has no stratformer entry")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has checkpoint format {version}, but this stratformer reads up to {FORMAT_VERSION}. "
            "Upgrade stratformer."
        )
    with naming(path):
        for older in range(version, FORMAT_VERSION):
            content[_KEY] = {**MIGRATIONS[older](content[_KEY]), "format_version": older + 1}
    return content


def write_checkpoint_file(path: str | Path, content: dict[str, Any]) -> None:
    with atomic_path(path, _require_readable) as partial, partial.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # torch hides a full disk behind an error of its zip writer
            if isinstance(error.__context__, OSError):
                raise OSError(f"Cannot write {path}: {error.__context__.strerror}.") from error
            raise


def checkpoint_hash(path: str | Path) -> str:
    """The SHA-256 of the file, as `sha256sum` gives it."""
    return hashlib.sha256(locate_checkpoint(path).read_bytes()).hexdigest()


@contextmanager
def naming(path: str | Path) -> Iterator[None]:
    """Blame the file for what goes wrong while its content is used."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged or was edited: {error!r}. Use another copy of it.") from error


def _require_readable(written: Path) -> None:
    with numpy_allowed():
        names = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(written))
    require(
        not names,
        f"The checkpoint would hold a pickled {names}, so it could never be loaded. Keep only tensors, numbers, "
        "text, lists and dicts in the state_dict() of your optimiser, schedule or callback.",
    )


def _read_weights_only(path: Path) -> Any:
    if path.is_dir():
        found = [*sorted(path.glob("*.ckpt")), *sorted(path.glob("checkpoints/*.ckpt"))]
        raise InputError(f"{path} is a folder. Give a checkpoint file" + (f", such as {found[0]}." if found else "."))
    if not path.exists():
        raise InputError(f"The checkpoint {path} does not exist. Training writes RUN_DIR/checkpoints/best.ckpt.")
    with open(path, "rb") as file, numpy_allowed():  # A schedule that calls np.cos leaves NumPy rates in the state.
        try:
            with zipfile.ZipFile(file) as archive:  # torch writes the checksums, but never reads them
                if damaged := archive.testzip():
                    raise zipfile.BadZipFile(f"wrong checksum of {damaged}")
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except pickle.UnpicklingError as error:
            raise _foreign(path, "it holds pickled objects, which are never loaded") from error
        except Exception as error:  # Neither reader has an error type of its own for junk.
            raise InputError(f"{path} is not a checkpoint, or is damaged or cut short. Copy it again.") from error


def _foreign(path: Path, reason: str) -> InputError:
    return InputError(
        f"{path} is not a stratformer checkpoint: {reason}. Convert other authors' files with `stratformer import`."
    )


def _restore_model(description: dict[str, Any], weights: dict[str, torch.Tensor]) -> Model:
    kind = description["kind"]
    require(kind in KINDS, f"the model kind {kind!r} is not one of {', '.join(KINDS)}. Upgrade stratformer.")
    with torch.random.fork_rng(devices=[]):  # Loading must not move a seeded run's random state.
        model: Model = KINDS[kind](**description["arguments"])
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"the weights do not fit the model that the file describes. {error}") from error
    return model.eval()


def _storable(value: Any, where: str) -> Any:
    """`value` in the types that load weights-only on every system. Anything else fails now, not at loading."""
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    if isinstance(value, (np.ndarray, np.generic)):
        return value.tolist()
    if isinstance(value, str):
        return str.__str__(value)[:]  # A subclass, such as torch's version string, would be pickled by name.
    if value is None or type(value) in (bool, int, float):
        return value
    raise InputError(f"{where} is a {type(value).__name__}; a checkpoint holds only numbers, text, lists and dicts.")
