"""`stratformer import`: convert a checkpoint of the original Stratified Transformer."""

import argparse
import inspect
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from stratformer.checkpoint.format import Checkpoint, Model
from stratformer.cli._hydra import compose
from stratformer.cli._messages import shell_words
from stratformer.data.sources.files import load_torch_file
from stratformer.errors import InputError
from stratformer.models.backbones.stratified.network import StratifiedBackbone
from stratformer.models.backbones.stratified.original import from_original_weights, original_name
from stratformer.models.semantic import SemanticSegmenter
from stratformer.training.run.build import build_checkpoint

_RECIPES = "s3dis, s3dis_swin, scannet or scannet_swin"


def main(argv: list[str]) -> int:
    options = _parser().parse_intermixed_args(argv)
    if not options.file.is_file():
        raise InputError(f"{options.file} is not a file. Give the authors' .pth checkpoint.")
    if options.output.is_dir() or (options.output.exists() and options.output.samefile(options.file)):
        raise InputError(f"-o {options.output} is a folder or the input itself. Name a new file, such as model.ckpt.")
    if options.output.exists() and not options.overwrite:
        raise InputError(f"-o {options.output} exists. Name a new file, or add --overwrite to replace it.")
    config: Any = OmegaConf.to_container(
        compose("train", [f"experiment={options.recipe}", *options.overrides]), resolve=True
    )
    recipe = build_checkpoint(config)
    if recipe.is_panoptic:
        raise InputError(f"The recipe {options.recipe} has a query decoder, which the original lacks. Use {_RECIPES}.")

    weights = _state_dict(options.file)
    try:
        model = _convert(weights, recipe.model)
    except InputError as error:
        raise InputError(f"{options.file} does not fit the recipe {options.recipe}: {error}.") from error
    run = {"imported_from": options.file.name, "recipe": Path(options.recipe).stem}
    checkpoint = replace(recipe, model=model, run=run)
    checkpoint.save(options.output)
    _report(checkpoint, recipe, options.output)
    return 0


def _state_dict(path: Path) -> Mapping[str, Any]:
    content = load_torch_file(path)
    if isinstance(content, Mapping) and "stratformer" in content:
        raise InputError(f"{path} is a stratformer checkpoint already. Give it to evaluate or predict as it is.")
    weights = content.get("state_dict", content) if isinstance(content, Mapping) else content
    if not isinstance(weights, Mapping):
        raise InputError(f"{path} holds a {type(weights).__name__}, not a checkpoint with a state_dict.")
    return weights


def _convert(weights: Mapping[str, Any], recipe: SemanticSegmenter) -> SemanticSegmenter:
    """The tensors give depths and widths. The recipe gives the windows, and fixes the features and the classes."""
    backbone = _backbone_arguments(recipe)
    window = backbone["voxel_size"] * backbone["window_voxels"]
    model = from_original_weights(
        weights,
        voxel_size=backbone["voxel_size"],
        window_voxels=backbone["window_voxels"],
        position_step=backbone["position_step"] or window / backbone["bins_per_window"],
        sparse_key_scale=backbone["sparse_key_scale"],
    )
    for argument, tensor, what in (
        ("in_channels", "backbone.stem.conv.weight", "input channels"),
        ("num_classes", "head.3.weight", "classes"),
    ):
        found, wanted = model.arguments[argument], recipe.arguments[argument]
        if found != wanted:
            raise InputError(f"{original_name(tensor, model)} is for {found} {what}, but the recipe has {wanted}")
    return model


def _backbone_arguments(model: Model) -> dict[str, Any]:
    defaults = {name: part.default for name, part in inspect.signature(StratifiedBackbone).parameters.items()}
    return {**defaults, **model.arguments["backbone"]}


def _report(checkpoint: Checkpoint, recipe: Checkpoint, output: Path) -> None:
    found, expected = _sizes(checkpoint), _sizes(recipe)
    print(f"Wrote {output}: {found}, {len(checkpoint.classes)} classes.")
    if found != expected:
        print(f"These are the file's sizes. The recipe's own are {expected}.")
    print(f"To score it: stratformer evaluate {shell_words(f'checkpoint={output}')} data.root=FOLDER split=val")


def _sizes(checkpoint: Checkpoint) -> str:
    backbone = _backbone_arguments(checkpoint.model)
    first = 0 if backbone["level0_attention"] else 1  # the tensors say nothing of a level without blocks
    return f"channels {backbone['channels']}, depths {backbone['depths'][first:]}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stratformer import",
        description="Convert a checkpoint of the original Stratified Transformer. No code in the file is run.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="the authors' .pth file, or a bare state dict")
    add("--recipe", required=True, metavar="NAME", help=f"what it was trained with: {_RECIPES}, or an experiment file")
    add("-o", "--output", type=Path, required=True, metavar="OUT.ckpt")
    add("--overwrite", action="store_true", help="replace the output if it exists")
    add("overrides", nargs="*", metavar="KEY=VALUE", help="changes to the recipe, such as data.dataset.test_area=1")
    return parser
