"""`stratformer inspect`: report on a folder of scans and write an experiment for it."""

import argparse
import math
from pathlib import Path

from stratformer._files import check_output
from stratformer.cli._inspection_report import describe_experiment, describe_findings
from stratformer.cli._messages import shell_words
from stratformer.data.inspection.experiment import design_experiment
from stratformer.data.inspection.experiment_file import earlier_splits, write_experiment
from stratformer.data.inspection.findings import inspect_folder
from stratformer.data.inspection.labels import parse_classes
from stratformer.errors import InputError
from stratformer.settings import require


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    output = options.output or Path(f"{options.folder.resolve().name or 'experiment'}.yaml")
    require(output.suffix == ".yaml", f"The experiment must be a .yaml file, not {output}.")
    if options.voxel_size is not None and not 0 < options.voxel_size < math.inf:
        raise InputError(f"--voxel-size must be a positive length, not {options.voxel_size}.")
    check_output(output, options.overwrite)
    findings = inspect_folder(
        options.folder,
        classes=parse_classes(options.classes) if options.classes else None,
        label_field=options.label_field,
        instance_field=options.instance_field,
        columns=options.columns,
        earlier=earlier_splits(output, options.folder),
    )
    print(describe_findings(findings), flush=True)
    require(not findings.obstacle, f"No experiment was written. {findings.obstacle}")
    experiment = design_experiment(findings, options.voxel_size, options.up, options.columns)
    write_experiment(output, experiment)
    print(f"\n{describe_experiment(experiment)}\n\nWrote {output}. To train:")
    print("  " + shell_words("stratformer", "train", f"experiment={output}", f"run_dir=runs/{output.stem}"))
    return 1 if findings.unreadable else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stratformer inspect",
        description="Report on a folder of labelled scans and write an experiment for `stratformer train`.",
    )
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="scans, in train/, val/ and test/ or not; nothing in it is changed")
    add("-o", "--output", type=Path, metavar="FILE", help="the experiment (default: DIR's name with .yaml, here)")
    add(
        "--classes",
        nargs="+",
        metavar="NAME=CODES",
        help="such as ground=2 vegetation=3,4,5, or a YAML file; other codes are ignored (default: a class per code)",
    )
    add("--label-field", metavar="NAME", help="the field with the class codes, if it has an unusual name")
    add("--instance-field", metavar="NAME", help="the field with the object ids, if it has an unusual name")
    add("--up", choices=["x", "y", "z", "-x", "-y", "-z"], metavar="AXIS", help="x, y or z; reversed as in --up=-y")
    add("--voxel-size", type=float, metavar="LENGTH", help="in the files' units (default: from the spacing)")
    add("--columns", metavar="NAMES", help="names for the columns of files without a header, such as 'x y z label'")
    add("--overwrite", action="store_true", help="replace an existing experiment; its scans stay in their splits")
    return parser
