"""The checkpoint format: a model, and all that is needed to apply it.

A checkpoint is a `torch.save` of plain containers and tensors. Our part lies under one key, so that a training
run can keep its own state in the same file. It is read weights-only, and no name in it is imported without consent.
"""

from __future__ import annotations

import pickle
import zipfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stratformer._files import atomic_path
from stratformer.checkpoint.settings import InstanceSettings, Tiling
from stratformer.data.classes import ClassMap
from stratformer.data.preprocessing import Preprocessing
from stratformer.errors import InputError
from stratformer.models.panoptic import PanopticSegmenter
from stratformer.models.plugins import named_classes
from stratformer.models.semantic import SemanticSegmenter

FORMAT_VERSION = 1
_KEY = "stratformer"

Model = SemanticSegmenter | PanopticSegmenter
_KINDS: dict[str, Callable[..., Model]] = {"semantic": SemanticSegmenter, "panoptic": PanopticSegmenter}

# Entry n turns the content of version n into that of version n + 1. Raising FORMAT_VERSION adds one.
_MIGRATIONS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {}


@dataclass
class Checkpoint:
    """A model with its preprocessing, classes and settings.

    Attributes:
        model: the bare model, without a DDP or compile wrapper.
        dataset: the description that `open_dataset` takes; it holds no root folder.
        statistics: of the training data: `spacing`, `extent` and others. None for imported weights.
        instances: the arguments of `InstanceSettings`.
        evaluation: the arguments of `EvaluationSettings`.
        run: facts about the training run, such as seed, commit and W&B group.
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

    @property
    def is_panoptic(self) -> bool:
        return isinstance(self.model, PanopticSegmenter)

    def to_dict(self) -> dict[str, Any]:
        """Our part of the file. The weights share their storage with the model, so storing both costs nothing."""
        kinds = [kind for kind, model_class in _KINDS.items() if type(self.model) is model_class]
        if not kinds:
            raise InputError(
                f"A checkpoint holds a SemanticSegmenter or a PanopticSegmenter, not a {type(self.model).__name__}. "
                "To use code of your own, replace the backbone's pattern, attention or block."
            )
        description = {
            "format_version": FORMAT_VERSION,
            "model": {"kind": kinds[0], "arguments": self.model.arguments},
            "preprocessing": self.preprocessing.to_dict(),
            "classes": self.classes.to_dict(),
            "tiling": asdict(self.tiling),
            "dataset": self.dataset,
            "statistics": self.statistics,
            # With the defaults written out, a later change of a default does not change an old model's results.
            "instances": asdict(InstanceSettings(**self.instances)) if self.is_panoptic else {},
            "evaluation": self.evaluation,
            "run": self.run,
        }
        return {_KEY: {**_plain(description, "checkpoint"), "weights": dict(self.model.state_dict())}}

    def save(self, path: str | Path) -> None:
        """Write a file without any training state."""
        content = self.to_dict()
        with atomic_path(Path(path)) as temporary, open(temporary, "wb") as file:
            torch.save(content, file)

    @classmethod
    def load(cls, path: str | Path, allow_import: bool = False) -> Checkpoint:
        """Read a file; the model comes back on the CPU, in evaluation mode.

        Args:
            allow_import: import the user's own classes that the model names. That runs their modules' code.
        """
        content = read_checkpoint_file(path)[_KEY]
        try:
            model = _build_model(content["model"], allow_import)
            _load_weights(model, content["weights"])
            return cls(
                model.eval(),
                Preprocessing.from_dict(content["preprocessing"]),
                ClassMap.from_dict(content["classes"]),
                Tiling(**content["tiling"]),
                **{key: content[key] for key in ("dataset", "statistics", "instances", "evaluation", "run")},
            )
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged or was edited: {error!r}. Use another copy of it.") from error


def read_checkpoint_file(path: str | Path) -> dict[str, Any]:
    """The whole file, training state included, on the CPU and in the current version of the format."""
    content = _read_weights_only(Path(path))
    ours = content.get(_KEY) if isinstance(content, dict) else None
    version = ours.get("format_version") if isinstance(ours, dict) else None
    if not isinstance(version, int) or version < 1:
        raise _foreign(Path(path), "it has no stratformer entry")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has checkpoint format {version}, but this stratformer reads up to {FORMAT_VERSION}. "
            "Upgrade stratformer."
        )
    for older in range(version, FORMAT_VERSION):
        content[_KEY] = {**_MIGRATIONS[older](content[_KEY]), "format_version": older + 1}
    return content


def _read_weights_only(path: Path) -> Any:
    if path.is_dir():
        found = [*sorted(path.glob("*.ckpt")), *sorted(path.glob("checkpoints/*.ckpt"))]
        raise InputError(f"{path} is a folder. Give a checkpoint file" + (f", such as {found[0]}." if found else "."))
    if not path.exists():
        raise InputError(f"The checkpoint {path} does not exist. Training writes RUN_DIR/checkpoints/best.ckpt.")
    with open(path, "rb") as file:
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:  # The unpickler has no error type of its own for junk.
            if isinstance(error, pickle.UnpicklingError) and zipfile.is_zipfile(path):
                raise _foreign(path, "it holds pickled objects, which are never loaded") from error
            raise InputError(f"{path} is not a checkpoint, or is damaged or cut short. Copy it again.") from error


def _foreign(path: Path, reason: str) -> InputError:
    return InputError(
        f"{path} is not a stratformer checkpoint: {reason}. "
        "Convert the original Stratified Transformer's files with `stratformer import`."
    )


def _build_model(description: dict[str, Any], allow_import: bool) -> Model:
    kind, arguments = description["kind"], description["arguments"]
    if kind not in _KINDS:
        raise InputError(f"the model kind {kind!r} is not one of {', '.join(_KINDS)}. Upgrade stratformer.")
    if (names := named_classes(arguments)) and not allow_import:
        raise InputError(
            f"the model is built from {', '.join(map(str, names))}, and importing that runs its code. If you trust "
            "this file, allow it: `allow_import=true` (evaluate), `--allow-import` (predict) or `allow_import=True`."
        )
    with torch.random.fork_rng(devices=[]):  # Loading must not move a seeded run's random state.
        return _KINDS[kind](**arguments)


def _load_weights(model: Model, weights: dict[str, torch.Tensor]) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"the weights do not fit the model that the file describes. {error}") from error


def _plain(value: Any, where: str) -> Any:
    """`value` in the types that load weights-only on every system. Anything else fails now, not at loading."""
    if isinstance(value, (np.ndarray, np.generic, torch.Tensor)):
        return value.tolist()
    if isinstance(value, dict):
        return {_plain(key, where): _plain(item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item, where) for item in value]
    if isinstance(value, str):
        return str.__str__(value)[:]  # A subclass, such as torch's version string, would be pickled by name.
    if value is None or type(value) in (bool, int, float):
        return value
    raise InputError(f"{where} is a {type(value).__name__}; a checkpoint holds only numbers, text, lists and dicts.")
