"""Checkpoints from the files of other authors' code, whose pickles are never run."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from stratformer.checkpoint.format import Checkpoint, checkpoint_hash
from stratformer.checkpoint.settings import Tiling
from stratformer.data.classes import ClassMap
from stratformer.data.preprocessing import Preprocessing
from stratformer.data.sources import open_dataset
from stratformer.data.sources.files import load_torch_file
from stratformer.errors import InputError
from stratformer.models.backbones.serialized import pointcept
from stratformer.models.backbones.serialized.releases import RELEASES
from stratformer.models.backbones.stratified import original
from stratformer.settings import require

_CONVERTERS = {"stratified": original.convert, "serialized": pointcept.convert}
_TILE_VOXELS = 102_400  # the crops that the released models were trained on


def release_named(source: str) -> str | None:
    """The release that a name such as `facebook/sonata` means, or that a downloaded file's path shows."""
    path = Path(source)
    names = [path.stem, *path.parts[-3:-2] * (path.parent.name == "model")]
    return next((name.lower() for name in names if name.lower() in RELEASES), None)


def import_release(name: str, file: Path | None = None, head: Path | None = None) -> Checkpoint:
    """A released model, downloaded unless its `file` is given. An encoder's head is looked for beside that file."""
    release = RELEASES[name]
    if head is None and release.head:
        head = file.with_name(release.head) if file else _download(release.repository, release.head)
        head = head if head.is_file() else None
    file = file or _download(release.repository, release.file)
    weights, config = _read(file)
    dataset, classes = dict(release.dataset), open_dataset(release.dataset, None).classes
    assert classes is not None
    with _fitting(file, name):
        model = release.model({**weights, **(_read(head)[0] if head else {})}, config)
        run: dict[str, Any] = {"licence": release.licence}
        if model.arguments["num_classes"] == 1:
            dataset, classes = {"kind": "folder"}, ClassMap.from_dict({"classes": ["unlabelled"]})
            run["encoder_only"] = True
        preprocessing = Preprocessing(release.voxel_size, release.features, unit=1.0)
        checkpoint = Checkpoint(model, preprocessing, classes, Tiling(_TILE_VOXELS), dataset, run=run)
        return _checked(checkpoint, name, file)


def import_with_recipe(file: Path, recipe: Checkpoint, name: str) -> Checkpoint:
    """The tensors give depths and widths. The recipe `name` gives the other settings, the features and the classes."""
    backbone = recipe.model.arguments["backbone"]
    require(not recipe.is_panoptic, f"The recipe {name} has a query decoder, which no importable file has.")
    require(backbone.get("kind") in _CONVERTERS, f"The recipe {name} has no built-in backbone to import into.")
    weights, _ = _read(file)
    with _fitting(file, f"the recipe {name}"):
        return _checked(replace(recipe, model=_CONVERTERS[backbone["kind"]](weights, backbone)), "imported", file)


def _checked(checkpoint: Checkpoint, name: str, file: Path) -> Checkpoint:
    sizes = {"in_channels": checkpoint.preprocessing.in_channels, "num_classes": len(checkpoint.classes)}
    for (argument, wanted), what in zip(sizes.items(), ("input channels", "classes"), strict=True):
        found = checkpoint.model.arguments[argument]
        require(found == wanted, f"its weights are for {found} {what}, not {wanted}")
    return replace(checkpoint, lineage=[{"name": name, "sha256": checkpoint_hash(file)}])


@contextmanager
def _fitting(file: Path, what: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{file} does not fit {what}: {str(error).removesuffix('.')}.") from error


def _download(repository: str, file: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise InputError("Downloading needs `pip install 'stratformer[hub]'`. Or give the file's path.") from error
    try:
        return Path(hf_hub_download(repository, file))
    except OSError as error:
        raise InputError(
            f"{file} cannot be fetched from {repository} on Hugging Face: {str(error).splitlines()[0]} "
            "Download it yourself, and give its path."
        ) from error


class _Inert:
    """Stands in for any class or function that a pickle names, such as a scheduler's."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


def _read(file: Path) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """The state dict, and an encoder's config."""
    require(file.is_file(), f"{file} is not a file. Give the authors' .pth checkpoint.")
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file) if zipfile.is_zipfile(file) else []
    except Exception as error:  # torch has no error type of its own for junk.
        raise InputError(f"{file} is not a torch file, or is cut short.") from error
    # torch fills only real dicts. NumPy's names are allowed as they are.
    stand_ins = [
        ((lambda *_: {}) if name.endswith("dict") else _Inert, name) for name in names if not name.startswith("numpy.")
    ]
    with torch.serialization.safe_globals(stand_ins):  # type: ignore[arg-type]
        content = load_torch_file(file)
    require(
        isinstance(content, Mapping), f"{file} holds a {type(content).__name__}, not a checkpoint with a state_dict."
    )
    require("stratformer" not in content, f"{file} is a stratformer checkpoint already. Use it as it is.")
    weights, config = content.get("state_dict", content), content.get("config")
    require(isinstance(weights, Mapping), f"The state_dict of {file} is a {type(weights).__name__}.")
    return weights, config if isinstance(config, Mapping) else {}
