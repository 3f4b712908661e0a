"""`stratformer predict`: label point-cloud files with a checkpoint."""

import argparse
import re
import sys

from tqdm import tqdm

from stratformer.cli._messages import shell_words


def main(argv: list[str]) -> int:
    options = vars(_parser().parse_intermixed_args(_joining_signed_axes(argv)))
    from stratformer.survey.batch import Outcome, predict_files  # here, so that --help needs no torch

    def show(outcome: Outcome) -> None:
        if outcome.state == "failed":
            tqdm.write(f"{outcome.trace}error: {outcome.error}", file=sys.stderr)
        elif outcome.state == "skipped" or outcome.summary is None:
            tqdm.write(f"{outcome.source}: skipped, {outcome.output} is finished")
        else:
            line = f"{outcome.source} -> {outcome.output}: {outcome.summary.points:,} points in {outcome.seconds:.1f} s"
            if outcome.summary.unlabelled:
                line += f"; {outcome.summary.unlabelled:,} non-finite, withheld or noise points are unlabelled"
            tqdm.write(line)
        sys.stdout.flush()

    outcomes = predict_files(progress=not options.pop("quiet", False), on_outcome=show, **options)
    files = {outcome.source: outcome for outcome in outcomes if outcome.output}
    failed = [str(source) for source, outcome in files.items() if outcome.state == "failed"]
    if failed and len(files) > 1:
        print(f"error: {len(failed)} of {len(files)} files failed: {', '.join(failed)}", file=sys.stderr)
    if files and not failed:
        one = [*(outcome.output for outcome in files.values()), "--checkpoint", options["checkpoint"]]
        print(f"To see it: stratformer view {shell_words(*(one if len(files) == 1 else [options['output']]))}")
    return int(any(outcome.state == "failed" for outcome in outcomes))


def _joining_signed_axes(argv: list[str]) -> list[str]:
    """argparse would take the -z of `--up -z` for a flag."""
    return re.sub(r"(^|\0)--up\0(?=-[xyzXYZ\d])", r"\1--up=", "\0".join(argv)).split("\0") if argv else []


def _axis(text: str) -> str | list[float]:
    return [float(part) for part in text.strip("[]").split(",")] if "," in text else text.lower().removeprefix("+")


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _number_or_none(text: str) -> float | None:
    return None if text.lower() in ("none", "null") else float(text)


def _parser() -> argparse.ArgumentParser:
    """Each option has the name of a keyword of `predict_files`, whose default applies unless it is given."""
    parser = argparse.ArgumentParser(
        prog="stratformer predict",
        description="Copy point clouds, adding pred_label, pred_score and, for instance models, pred_instance.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a file, or airborne for the shipped model")
    add("inputs", nargs="+", metavar="INPUT", help="files, folders or patterns such as 'scans/**/*.laz'")
    add("-o", "--output", required=True, help="a folder, or for one input a file with a known extension")

    add = parser.add_argument_group("input").add_argument
    add("--scale", type=float, help="converts to the training data's unit, such as 0.3048 for feet (default: by CRS)")
    add("--up", type=_axis, metavar="AXIS", help="the axis that points up, such as y or -z (default: as in training)")
    add("--columns", metavar="NAMES", help="for files without a header, such as 'x y z red green blue'")
    add("--adjacent", action="append", metavar="PATH", help="also borrow margins from these files; repeatable")
    add("--allow-import", action="store_true", help="import your own classes that the checkpoint names")

    add = parser.add_argument_group("output").add_argument
    add("--classification", action="store_true", help="also write the labels into the LAS classification")
    add("--replace-ignored", action="store_true", help="there, also replace codes outside the model's classes")
    add("--only-unclassified", action="store_true", help="there, replace only the codes 0 and 1")
    add("--feature-colours", action="store_true", help="add the principal components of the backbone's features")
    add("--skip-finished", action="store_true", help="keep the outputs that are up to date, and redo our others")
    add("--overwrite", action="store_true", help="replace outputs that exist")
    add("--overwrite-input", action="store_true", help="allow an output to replace its input")
    add("--quiet", action="store_true", help="show no progress bar")

    add = parser.add_argument_group("products").add_argument
    add("--terrain", action="store_true", help="also write the terrain model, <stem>.dtm.tif")
    add("--surface", action="store_true", help="the surface model, <stem>.dsm.tif")
    add("--canopy", action="store_true", help="the canopy height, <stem>.chm.tif")
    add("--height-above-ground", action="store_true", help="each point's height above the terrain, as a field")
    add("--cell", type=float, metavar="LENGTH", help="the rasters' cell size in the files' unit (default: about 1 m)")
    add("--objects", metavar="FILE", help="a row per object: .csv, .geojson or .gpkg")
    add("--object-classes", type=_names, metavar="A,B", help="those to list (default: things, or else buildings)")

    add = parser.add_argument_group("objects of an instance model (defaults: the checkpoint's)").add_argument
    add("--min-score", type=float, metavar="X", help="a mask that scores lower is no object")
    add("--max-overlap", type=float, metavar="X", help="nor is one of which better objects cover a larger share")
    add("--min-object-voxels", type=int, metavar="N", help="a smaller patch takes the label of its surroundings")
    add("--split-distance", type=_number_or_none, metavar="LENGTH", help="cut masks into connected parts, or none")
    add("--duplicate-iou", type=_number_or_none, help=argparse.SUPPRESS)
    add("--max-masks", type=_number_or_none, help=argparse.SUPPRESS)

    add = parser.add_argument_group("tiles and devices").add_argument
    add("--protocol", choices=["single", "tta", "voting"], help="tta averages four turned copies of each tile")
    add("--tile-points", type=int, metavar="N", help="most voxels in a tile (default: the checkpoint's)")
    add("--overlap", type=float, help="a tile's margin as a fraction of its width (default: the checkpoint's)")
    add("--device", help="auto, cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--devices", type=int, metavar="N", help="share the files among N local workers, one per GPU")
    add("--scheduler", metavar="tcp://HOST:PORT", help="share them among the workers of a running Dask cluster")
    add("--workers", type=int, metavar="N", help="threads that prepare tiles (default: 0 on a CPU, up to 8 on a GPU)")
    return parser
