"""What the files of a folder add up to: label field, splits, classes and problems."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

import numpy as np
from tqdm import tqdm

from stratformer.data.classes import ClassMap
from stratformer.data.content import SAME_SCAN
from stratformer.data.inspection.labels import class_counts, complete_classes, total_counts
from stratformer.data.inspection.splits import choose_validation, overlaps, split_of
from stratformer.data.inspection.summary import MAX_CODES, FileSummary, Labels, summarise
from stratformer.data.review import common_unit
from stratformer.data.sources.folder import files_below
from stratformer.data.sources.scenes import FileScene
from stratformer.errors import InputError, some_of
from stratformer.io import READABLE_SUFFIXES
from stratformer.settings import require
from stratformer.structures.cloud import field_key
from stratformer.structures.conventions import INSTANCE_FIELDS, LABEL_FIELDS

_ALSO_FOR_NOTES = {".txt", ".csv", ".tsv"}
_RARE_POINTS = 1000
_SPACING_FACTOR = 2.5


@dataclass
class Findings:
    """All that is known about a folder.

    Attributes:
        files: those that could be read. The others are `unreadable`, or `passed_over` if they seem to be notes.
        splits: the files that training can use. Without "val", a strip of the one training file serves.
        unit: of all lengths, in metres, if a file states one.
        problems: sentences for the user.
        obstacle: why no experiment can be written, if so. `classes` is then None.
    """

    root: Path
    files: list[FileSummary] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    unit: float | None = None
    label_field: str = ""
    instance_field: str | None = None
    splits: dict[str, list[FileSummary]] = field(default_factory=dict)
    classes: ClassMap | None = None
    problems: list[str] = field(default_factory=list)
    obstacle: str | None = None

    def labels(self, files: Iterable[FileSummary]) -> list[Labels]:
        return [labels for file in files if (labels := file.labels.get(self.label_field)) is not None]

    @property
    def used(self) -> list[FileSummary]:
        return [file for files in self.splits.values() for file in files]

    @property
    def is_asprs(self) -> bool:
        return field_key(self.label_field) == "classification"

    def note(self, problem: str, files: Iterable[FileSummary]) -> None:
        """Records a problem if any file has it."""
        if names := [file.name for file in files]:
            self.problems.append(f"{problem}: {some_of(names, 5)}.")


def inspect_folder(
    root: Path,
    classes: ClassMap | None = None,
    label_field: str | None = None,
    instance_field: str | None = None,
    columns: str | None = None,
    earlier: Mapping[str, Sequence[str]] | None = None,
) -> Findings:
    """Reads every point cloud below `root` once, and changes nothing there. Files stay in their `earlier` split."""
    require(root.is_dir(), f"{root} is not a folder. Give the folder that holds the scans.")
    paths, _ = files_below(root)
    require(paths, f"{root} holds no point clouds ({', '.join(READABLE_SUFFIXES)}).")
    findings = Findings(root)
    label_fields = [label_field] if label_field else LABEL_FIELDS
    instance_fields = [instance_field] if instance_field else INSTANCE_FIELDS
    _choose_unit(findings, paths)
    errors = {}
    for path in tqdm(paths, desc="Reading", unit="file", leave=False, disable=None):
        try:
            findings.files.append(summarise(root, path, label_fields, instance_fields, columns, findings.unit or 1))
        except (InputError, OSError) as error:
            errors[path] = str(error)
    _note_errors(findings, errors)
    try:
        _check_coordinates(findings)
        findings.label_field = _choose_label_field(findings, label_fields)
        _split(findings, _usable_files(findings, classes), earlier or {})
        _keep_apart(findings)
        _choose_classes(findings, classes, instance_field)
        _check_splits(findings)
    except InputError as error:
        findings.obstacle = str(error)
    return findings


def _choose_unit(findings: Findings, paths: list[Path]) -> None:
    units = {}
    for path in paths:
        with suppress(InputError, OSError):  # Reading it will say why.
            units[str(path)] = FileScene("", path).unit
    try:
        findings.unit = common_unit(units)
    except InputError as error:
        findings.unit = 1.0
        findings.problems.append(f"Metres are assumed. {error}")


def _note_errors(findings: Findings, errors: dict[Path, str]) -> None:
    """A table or a text beside scans of another format is no damaged scan."""
    in_use = {Path(file.name).suffix.lower() for file in findings.files}
    for path, message in errors.items():
        name = path.relative_to(findings.root).as_posix()
        if in_use and path.suffix.lower() in _ALSO_FOR_NOTES - in_use:
            findings.passed_over.append(name)
        else:
            findings.unreadable.append(name)
            findings.problems.append(f"Left out. {message}")


def _check_coordinates(findings: Findings) -> None:
    files = [file for file in findings.files if file.shape.spacing]
    findings.note("Left out, with no extent or no points", (file for file in findings.files if not file.shape.spacing))
    findings.note("Rows with non-finite coordinates, which training skips", (f for f in files if f.points < f.rows))
    if not files:
        raise InputError(f"No file could be read and holds points. {''.join(findings.problems[:1])}")
    usual = np.median([file.shape.spacing for file in files])
    findings.note(
        f"Spacing more than {_SPACING_FACTOR} times off the usual {usual:.3g}, as with another sensor or unit",
        (file for file in files if not 1 / _SPACING_FACTOR < file.shape.spacing / usual < _SPACING_FACTOR),
    )


def _choose_label_field(findings: Findings, candidates: Sequence[str]) -> str:
    def codes(name: str) -> set[int]:
        return set(total_counts([labels for file in findings.files if (labels := file.labels.get(name))]))

    if name := next((name for name in candidates if len(codes(name)) > 1), None):
        return name
    fields = dict.fromkeys(name for file in findings.files for name in file.spellings.values())
    wanted = "No field with a usual name holds" if candidates[1:] else f"The field {candidates[0]!r} does not hold"
    raise InputError(
        f"{wanted} class codes: whole numbers, with 2 to {MAX_CODES} different values. Name the label field with "
        f"--label-field. The files' fields are: {', '.join(fields) or 'none'}."
    )


def _usable_files(findings: Findings, given: ClassMap | None) -> list[FileSummary]:
    files = [file for file in findings.files if file.shape.spacing]
    zero_is_a_class = given is not None and any(0 in codes for codes in given.codes)
    never_classified = {0} if findings.is_asprs and not zero_is_a_class else set()
    unlabelled = [file for file in files if set(total_counts(findings.labels([file]))) <= never_classified]
    findings.note(f"Left out, without class codes in {findings.label_field!r}", unlabelled)
    by_scene: dict[Path, FileSummary] = {}
    files = [file for file in files if file not in unlabelled]
    twins = [file for file in files if by_scene.setdefault(Path(file.name).with_suffix(""), file) is not file]
    findings.note("Left out, as another file has the same name in another format", twins)
    by_content: dict[str, FileSummary] = {}
    files = sorted(by_scene.values(), key=lambda file: split_of(file.name) != "train")
    for file in files:
        if (first := by_content.setdefault(file.content.digest, file)) is not file:
            findings.problems.append(f"Left out, as it holds the same points as {first.name}: {file.name}.")
    return list(by_content.values())


def _split(findings: Findings, files: list[FileSummary], earlier: Mapping[str, Sequence[str]]) -> None:
    train, val, test, loose = ([f for f in files if split_of(f.name) == key] for key in ("train", "val", "test", None))
    if train:
        findings.note("Left out, being in none of the folders train, val and test", loose)
    train = train or loose
    if not train:
        raise InputError("No labelled file is left for training. Put some into a folder called train.")
    if not val:
        val = choose_validation({file: total_counts(findings.labels([file])) for file in train}, earlier)
        train = [file for file in train if file not in val]
    findings.splits = {key: files for key, files in (("train", train), ("val", val), ("test", test)) if files}


def _keep_apart(findings: Findings) -> None:
    """Reports splits that overlap, and leaves out the held-out files that training would refuse."""
    for first, second in combinations(findings.splits, 2):
        for one, other, share in overlaps(findings.splits[first], findings.splits[second]):
            pair = f"{one.name} ({first}) and {other.name} ({second})"
            if share >= SAME_SCAN:
                findings.splits[second] = [file for file in findings.splits[second] if file is not other]
                findings.problems.append(f"{pair} hold the same points, so the second is left out.")
                continue
            low, high = np.maximum(one.low, other.low), np.minimum(one.high, other.high)
            what = f"share about {share:.0%} of the smaller one's points" if share else "seem to cover the same ground"
            findings.problems.append(
                f"{pair} {what}, which flatters the scores. They overlap by {high[0] - low[0]:.3g} x "
                f"{high[1] - low[1]:.3g}, in x {low[0]:.2f} to {high[0]:.2f} and y {low[1]:.2f} to {high[1]:.2f}. "
                "Cut that part from one of them."
            )
    findings.splits = {split: files for split, files in findings.splits.items() if files}
    if "val" not in findings.splits:
        findings.problems.append("No file is left for validation, so a strip of the training data is held out.")


def _choose_classes(findings: Findings, given: ClassMap | None, asked_instances: str | None) -> None:
    lacking = [file for file in findings.used if file.instance_field is None]
    if lacking and (asked_instances or (given and given.things)):
        raise InputError(f"{lacking[0].name} has no instance field {asked_instances or ''}. Check --instance-field.")
    train = findings.labels(findings.splits["train"])
    names = {field_key(file.instance_field or "") for file in findings.used}
    if len(names) > 1:
        findings.problems.append("Instances are not used, since the files do not all have the same instance field.")
        train = [Labels(labels.counts) for labels in train]
    classes = complete_classes(given, train, findings.labels(findings.used), findings.is_asprs)
    if not any(class_counts(classes, train)):
        raise InputError(f"No class has points: the training files hold the codes {sorted(total_counts(train))}.")
    findings.classes = classes
    findings.instance_field = findings.used[0].instance_field if classes.things else None
    findings.note(
        "Instance id 0 seems to mean none, but is on things too, where it counts as one object. Make it -1 in",
        (file for file in findings.used if any(_mixes_zero(labels, classes) for labels in findings.labels([file]))),
    )


def _mixes_zero(labels: Labels, classes: ClassMap) -> bool:
    """Whether 0 is the only instance id of a stuff class and also one of a thing class."""
    of_things = {code for index in classes.things for code in classes.codes[index]}
    on_stuff = any(ids == {0} for code, ids in labels.ids.items() if code not in of_things)
    return on_stuff and any(0 in labels.ids.get(code, ()) for code in of_things)


def _check_splits(findings: Findings) -> None:
    assert findings.classes is not None
    splits = {"val": findings.splits["train"], **findings.splits}
    train, val = (class_counts(findings.classes, findings.labels(splits[key])) for key in ("train", "val"))
    for name, in_train, in_val in zip(findings.classes.names, train, val, strict=True):
        if in_train < min(_RARE_POINTS, sum(train) / 100):
            findings.problems.append(f"Class {name!r} has only {in_train:,} training points. Merge or leave it out.")
        elif not in_val:
            findings.problems.append(f"Class {name!r} has no validation points, so no score will show how it does.")
