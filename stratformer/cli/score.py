"""`stratformer score`: score files that already hold predictions."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from stratformer.checkpoint.format import read_checkpoint_file
from stratformer.checkpoint.settings import EvaluationSettings
from stratformer.cli._hydra import compose
from stratformer.cli._messages import plain_warnings
from stratformer.cli._results import write_results
from stratformer.data.classes import ClassMap
from stratformer.data.preprocessing import Preprocessing
from stratformer.data.setup import DataSetup
from stratformer.errors import InputError
from stratformer.evaluation.labelled_files import has_instances, score_file
from stratformer.evaluation.scores import Evaluation
from stratformer.structures.cloud import field_key
from stratformer.survey.paths import distinct_names, find_inputs


def main(argv: list[str]) -> int:
    options = _parser().parse_intermixed_args(argv)
    classes, preprocessing, settings = _description(options)
    fields = {"label_field": options.label_field, "instance_field": options.instance_field}
    preprocessing = replace(preprocessing, **{key: value for key, value in fields.items() if value})
    if not options.truth and field_key(options.field) == field_key(preprocessing.label_field):
        raise InputError(f"The field '{options.field}' would be scored against itself. Name the truth with --truth.")
    predicted = _scenes(options.inputs)
    truth = _scenes(options.truth) if options.truth else predicted
    if options.truth and len(truth) == len(predicted) == 1:
        truth = dict(zip(predicted, truth.values(), strict=True))
    if unmatched := sorted(predicted.keys() ^ truth.keys()):
        missing = "truth" if unmatched[0] in predicted else "prediction"
        raise InputError(f"The scene '{unmatched[0]}' has no {missing}. Files are paired by name, without extension.")

    with_instances = preprocessing.instance_field is not None and has_instances(next(iter(predicted.values())))
    evaluation = Evaluation(classes, with_instances, "files", EvaluationSettings(**settings).min_instance_points)
    with plain_warnings():
        for name, path in predicted.items():
            score_file(evaluation, name, path, truth[name], preprocessing, options.field)
        print(evaluation.table())
        if options.output is not None:
            write_results(evaluation, options.output, split=None, checkpoint=None)
    return 0


def _description(options: argparse.Namespace) -> tuple[ClassMap, Preprocessing, dict[str, Any]]:
    """The classes, the names of the truth's fields, and the evaluation settings."""
    if options.checkpoint is not None:
        stored = read_checkpoint_file(options.checkpoint)["stratformer"]
        preprocessing = Preprocessing.from_dict(stored["preprocessing"])
        return ClassMap.from_dict(stored["classes"]), preprocessing, stored["evaluation"]
    config: Any = OmegaConf.to_container(compose("train", [f"experiment={options.experiment}"]), resolve=True)
    setup = DataSetup(config["data"])
    return setup.classes, setup.preprocessing, config["evaluation"]


def _scenes(arguments: list[str]) -> dict[str, Path]:
    names, problems = find_inputs(arguments)
    if problems:
        raise InputError(" ".join(problems))
    scenes: dict[str, Path] = {}
    for path, relative in distinct_names(names).items():
        name = relative.with_suffix("").as_posix()
        if scenes.setdefault(name, path) != path:
            raise InputError(f"{scenes[name]} and {path} would both be the scene '{name}'. Leave one out.")
    return scenes


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stratformer score", description="Score files that already hold predictions.", allow_abbrev=False
    )
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="files, folders or patterns")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--checkpoint", type=Path, help="take the classes and the truth's fields from this file")
    source.add_argument("--experiment", help="or from this experiment: a name or a YAML file")
    add("--truth", action="append", metavar="PATH", help="files with the truth, paired by name (default: the inputs)")
    add("--field", default="pred_label", help="the field with the predicted codes (default: pred_label)")
    add("--label-field", metavar="NAME", help="the field with the true codes")
    add("--instance-field", metavar="NAME", help="the field with the true instances")
    add("-o", "--output", type=Path, metavar="DIR", help="write metrics.json and report.html there")
    return parser
