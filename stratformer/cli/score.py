"""`stratformer score`: score files that already hold predictions."""

import argparse
from pathlib import Path


def main(argv: list[str]) -> int:
    options = vars(_parser().parse_intermixed_args(argv))
    from stratformer.evaluation import score  # here, so that --help need not load torch
    from stratformer.evaluation.tables import score_table
    from stratformer.training.config.command import compose

    if options["experiment"] is not None:
        options["experiment"] = compose("train", [f"experiment={options['experiment']}"])
    print(score_table(score(**options)))
    if folder := options["output"]:
        print(f"Wrote {folder / 'metrics.json'} and {folder / 'report.html'}")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stratformer score", description="Score files that already hold predictions.", allow_abbrev=False
    )
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="files, folders or patterns")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--checkpoint", help="take the classes and the truth's fields from this file")
    source.add_argument("--experiment", help="or from this experiment: a name or a YAML file")
    add("--truth", action="append", metavar="PATH", help="files with the truth, paired by name (default: the inputs)")
    add("--field", default="pred_label", help="the field with the predicted codes (default: pred_label)")
    add("--label-field", metavar="NAME", help="the field with the true codes")
    add("--instance-field", metavar="NAME", help="the field with the true instances")
    add("--checked", action="store_true", help="people have checked the classification that `predict` wrote")
    add("-o", "--output", type=Path, metavar="DIR", help="write metrics.json and report.html there")
    add("--overwrite", action="store_true", help="replace them if they exist")
    add("--allow-import", action="store_true", help="import your own classes that the checkpoint names")
    return parser
