"""The text that `stratformer inspect` prints."""

from collections import Counter

from stratformer.data.inspection.experiment import Experiment
from stratformer.data.inspection.findings import Findings
from stratformer.data.inspection.labels import total_counts
from stratformer.errors import some_of
from stratformer.evaluation.tables import format_table

_MAX_FILE_ROWS, _MAX_PROBLEMS = 30, 100


def describe_findings(findings: Findings) -> str:
    sections = [f"{findings.root}: {len(findings.files):,} files, {sum(f.rows for f in findings.files):,} points"]
    if findings.passed_over:
        sections[0] += f"\nPassed over, as they do not read as points: {some_of(findings.passed_over, 5)}"
    if findings.files:
        sections += [_file_table(findings), _field_table(findings)]
    if findings.splits:
        sections.append(_label_table(findings))
    problems = "\n".join(f"  - {problem}" for problem in findings.problems[:_MAX_PROBLEMS])
    if len(findings.problems) > _MAX_PROBLEMS:
        problems += f"\n  ... and {len(findings.problems) - _MAX_PROBLEMS:,} more"
    if problems or not findings.obstacle:
        sections.append(f"Problems:\n{problems}" if problems else "No problems found.")
    return "\n\n".join(sections)


def describe_experiment(experiment: Experiment) -> str:
    data, reasons = experiment.settings["data"], experiment.reasons
    things = [entry["name"] for entry in data["classes"] if entry.get("thing")]
    lines = {
        "task": f"panoptic: instances of {', '.join(things)} from {data['instance_field']!r}" if things else "semantic",
        "up axis": f"{data['up_axis'] or 'z'} ({reasons['data.up_axis']})",
        "voxel size": f"{data['voxel_size']:g} ({reasons['data.voxel_size']})",
        "features": ", ".join(map(str, data["features"])),
        "crop": f"{data['crop_points']:,} voxels",
        "steps": f"{experiment.settings['trainer']['max_steps']:,} ({reasons['trainer.max_steps']})",
    }
    return "\n".join([reasons["data"], *(f"  {name:<12}{text}" for name, text in lines.items())])


def _file_table(findings: Findings) -> str:
    split_of = {file.name: split for split, files in reversed(findings.splits.items()) for file in files}
    order = {split: position for position, split in enumerate(findings.splits)}
    rows = [
        [
            file.name,
            split_of.get(file.name, "-"),
            f"{file.rows:,}",
            " x ".join(f"{length:.4g}" for length in file.high - file.low) if file.points else "-",
            f"{file.shape.spacing:.3g}",
        ]
        for file in sorted(findings.files, key=lambda file: order.get(split_of.get(file.name, ""), 3))[:_MAX_FILE_ROWS]
    ]
    lines = [format_table(["file", "split", "points", "extent", "spacing"], rows)]
    if len(findings.files) > len(rows):
        lines.append(f"... and {len(findings.files) - len(rows):,} more")
    if findings.splits:
        lines.append("Files per split: " + ", ".join(f"{key} {len(files):,}" for key, files in findings.splits.items()))
    return "\n".join(lines)


def _field_table(findings: Findings) -> str:
    files, rows, constant = findings.files, [], []
    present = Counter(key for file in files for key in file.spellings)
    for key, name in {key: name for file in files for key, name in file.spellings.items()}.items():
        limits = [limit for file in files for limit in file.ranges.get(key, ())]
        if limits and min(limits) == max(limits):
            constant.append(name)
        else:
            values = f"{min(limits):.6g} to {max(limits):.6g}" if limits else "no numbers"
            rows.append([name, str(present[key]), str(sum(file.varies(key) for file in files)), values])
    table = format_table(["field", "in files", "varies in", "values"], rows) if rows else "No field varies."
    return f"{table}\nConstant: {', '.join(constant)}" if constant else table


def _label_table(findings: Findings) -> str:
    counts = {split: total_counts(findings.labels(files)) for split, files in findings.splits.items()}
    names, other = {}, "-"
    if classes := findings.classes:
        names = {code: name for name, codes in zip(classes.names, classes.codes, strict=True) for code in codes}
        other = "(ignored)"
    codes = sorted(set().union(*counts.values()))
    rows = [[str(code), names.get(code, other), *(f"{count[code]:,}" for count in counts.values())] for code in codes]
    return format_table([findings.label_field, "class", *counts], rows)
