"""`stratformer import`: convert weights released by other authors."""

import argparse
from pathlib import Path

from stratformer._files import check_output
from stratformer.checkpoint.importing import RELEASES, import_release, import_with_recipe, release_named
from stratformer.cli._messages import shell_words
from stratformer.settings import require


def main(argv: list[str]) -> int:
    options = _parser().parse_intermixed_args(argv)
    file, output, recipe = Path(options.file), options.output, options.recipe or release_named(options.file) or ""
    inputs = [path for path in (file, options.head) if path and path.exists()]
    is_input = output.exists() and any(map(output.samefile, inputs))
    require(not is_input, f"-o {output} is the input itself. Name a new file, such as model.ckpt.")
    check_output(output, options.overwrite)
    require(
        recipe,
        f"'{file}' is not the name of a released model, and tensors do not show how they were trained. "
        f"Add --recipe with an experiment, such as s3dis or scannet_ptv3, or with one of {', '.join(RELEASES)}.",
    )
    if recipe in RELEASES:
        require(
            not options.overrides, f"{recipe} has fixed settings. KEY=VALUE changes a --recipe that is an experiment."
        )
        by_name = not file.is_file() and not file.suffix and release_named(options.file) == recipe
        checkpoint = import_release(recipe, None if by_name else file, options.head)
    else:
        from stratformer.training.config.command import compose  # here, because Lightning is slow to import
        from stratformer.training.run.build import build_checkpoint

        require(options.head is None, "--head goes with a released encoder, not with an experiment.")
        config = compose("train", [f"experiment={recipe}", *options.overrides])
        checkpoint = import_with_recipe(file, build_checkpoint(config), recipe)
    checkpoint.save(output)

    parameters = sum(parameter.numel() for parameter in checkpoint.model.parameters())
    if checkpoint.run.get("encoder_only"):
        print(f"Wrote {output}: an encoder of {parameters:,} parameters without a head, for init_from and features.")
    else:
        print(f"Wrote {output}: {parameters:,} parameters, {len(checkpoint.classes)} classes.")
        print(f"To use it: stratformer predict {shell_words(str(output))} SCAN -o OUT")
    if licence := checkpoint.run.get("licence"):
        print(f"Licence: {licence}")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stratformer import",
        description="Convert weights of the Stratified Transformer, PTv3, LitePT, Sonata, Concerto or Utonia. "
        "No code in the file is run.",
        epilog=f"Released models: {', '.join(RELEASES)}.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("file", metavar="FILE", help="a .pth file, or the name of a released model to fetch from Hugging Face")
    add("--recipe", metavar="NAME", help="the experiment or released model that FILE is, unless its path shows that")
    add("--head", type=Path, metavar="FILE", help="an encoder's linear head; by default the released one")
    add("-o", "--output", type=Path, required=True, metavar="OUT.ckpt", help="the checkpoint to write")
    add("--overwrite", action="store_true", help="replace the output if it exists")
    add("overrides", nargs="*", metavar="KEY=VALUE", help="changes to the experiment, such as data.dataset.test_area=1")
    return parser
