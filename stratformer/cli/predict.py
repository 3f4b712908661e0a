"""`stratformer predict`: label point-cloud files with a checkpoint."""

import argparse
import os
import sys
import time
import traceback
from functools import partial
from pathlib import Path

from stratformer.cli._messages import plain_warnings, shell_words
from stratformer.cli._ranks import run_ranks
from stratformer.errors import InputError
from stratformer.inference.predictor import Predictor
from stratformer.inference.tiles.protocols import PROTOCOLS
from stratformer.survey.paths import check_adjacent_are_kept, find_inputs, is_finished, plan_outputs


@plain_warnings()
def main(argv: list[str]) -> int:
    parser = _parser()
    options = parser.parse_intermixed_args(argv)
    if options.replace_ignored and not options.classification:
        parser.error("--replace-ignored needs --classification")
    if options.allow_import:
        sys.path.append(os.getcwd())
    names, problems = find_inputs(options.inputs, options.output, options.columns)
    if not names:
        raise InputError(" ".join(problems))
    adjacent, missing = find_inputs(options.adjacent, options.output, options.columns)
    if missing:
        raise InputError(f"--adjacent {' '.join(missing)}")
    outputs = plan_outputs(names, options.output, one_input=len(names) + len(problems) == 1)
    check_adjacent_are_kept(outputs, adjacent, options.columns)
    for problem in problems:
        print(f"error: {problem}", file=sys.stderr)

    shares = run_ranks(partial(_predict_share, options, outputs, list(adjacent)), options.devices)
    failed = [str(path) for share in shares for path in share]
    if failed and len(outputs) > 1:
        print(f"error: {len(failed)} of {len(outputs)} files failed: {', '.join(failed)}", file=sys.stderr)
    if not failed and len(outputs) == 1:
        print(f"To see it: stratformer view {shell_words(*outputs.values(), '--checkpoint', options.checkpoint)}")
    return 1 if failed or problems else 0


@plain_warnings()
def _predict_share(
    options: argparse.Namespace, outputs: dict[Path, Path], adjacent: list[Path], rank: int, world_size: int
) -> list[Path]:
    """Label this rank's files, and return those that failed."""
    share = list(outputs.items())[rank::world_size]
    if world_size > 1:
        print(f"Rank {rank} of {world_size} takes {len(share)} of the {len(outputs)} files.")
    predictor = Predictor(
        options.checkpoint,
        device=options.device,
        protocol=options.protocol,
        scale=options.scale,
        tile_points=options.tile_points,
        overlap=options.overlap,
        workers=options.workers,
        allow_import=options.allow_import,
        progress=not options.quiet,
    )
    failed = []
    for source, destination in share:
        if options.skip_finished and is_finished(source, destination, options.checkpoint, options.columns):
            print(f"{source}: skipped, {destination} is finished")
            continue
        try:
            _predict_file(predictor, source, destination, adjacent, options)
        except Exception as error:  # Whatever one file causes, the others are finished.
            if not isinstance(error, (InputError, OSError, MemoryError)):
                traceback.print_exc()
            message = str(error) or type(error).__name__
            print(f"error: {message if str(source) in message else f'{source}: {message}'}", file=sys.stderr)
            failed.append(source)
    return failed


def _predict_file(
    predictor: Predictor, source: Path, destination: Path, adjacent: list[Path], options: argparse.Namespace
) -> None:
    start = time.perf_counter()
    summary = predictor.predict_file(
        source,
        destination,
        adjacent=adjacent,
        columns=options.columns,
        classification=options.classification,
        replace_ignored=options.replace_ignored,
        overwrite_input=options.overwrite_input,
    )
    line = f"{source} -> {destination}: {summary.num_points:,} points in {time.perf_counter() - start:.1f} s"
    if summary.num_unlabelled:
        line += f"; {summary.num_unlabelled:,} non-finite, withheld or noise points are unlabelled"
    print(line, flush=True)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stratformer predict",
        description="Copy point clouds, adding pred_label, pred_score and, for instance models, pred_instance.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("checkpoint", type=Path, metavar="CHECKPOINT")
    add("inputs", nargs="+", metavar="INPUT", help="files, folders or patterns such as 'scans/**/*.laz'")
    add("-o", "--output", type=Path, required=True, help="a folder, or for one input a file with a known extension")

    add = parser.add_argument_group("input").add_argument
    add("--scale", type=float, default=1.0, help="converts to the training data's unit, such as 0.3048 for feet")
    add("--columns", metavar="NAMES", help="for files without a header, such as 'x y z red green blue'")
    add("--adjacent", action="append", default=[], metavar="PATH", help="borrow margins from these files; repeatable")
    add("--allow-import", action="store_true", help="import your own classes that the checkpoint names")

    add = parser.add_argument_group("output").add_argument
    add("--classification", action="store_true", help="also write the labels into the LAS classification")
    add("--replace-ignored", action="store_true", help="there, also replace codes outside the model's classes")
    add("--skip-finished", action="store_true", help="skip inputs whose output is complete and up to date")
    add("--overwrite-input", action="store_true", help="allow an output to replace its input")
    add("--quiet", action="store_true", help="show no progress bar")

    add = parser.add_argument_group("tiles and devices").add_argument
    add("--protocol", choices=list(PROTOCOLS), default="single", help="tta averages four turned copies of each tile")
    add("--tile-points", type=int, metavar="N", help="most voxels in a tile (default: the checkpoint's)")
    add("--overlap", type=float, help="a tile's margin as a fraction of its width (default: the checkpoint's)")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--devices", type=int, default=1, metavar="N", help="share the files among N processes, one per GPU")
    add("--workers", type=int, metavar="N", help="threads that prepare tiles (default: 0 on a CPU, up to 8 on a GPU)")
    return parser
