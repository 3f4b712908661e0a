"""From the files, folders and patterns that a user names to the inputs, and to where each one's output goes."""

from __future__ import annotations

import glob
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from stratformer.data.sources.folder import files_below
from stratformer.errors import InputError
from stratformer.io import READABLE_SUFFIXES, WRITABLE_SUFFIXES, open_cloud, output_name
from stratformer.survey.records import Record, located

Columns = str | Sequence[str] | None


def find_inputs(
    arguments: Sequence[str], outside: Path | None = None, columns: Columns = None
) -> tuple[dict[Path, Path], list[str]]:
    """Expand folders and patterns, as not every shell does.

    Args:
        outside: the output folder. A search that starts above it passes over the outputs there, so that a second run
            finds the same files. Scans there that hold no prediction are inputs like any other.
        columns: names for the columns of files that have none.

    Returns:
        Each file once, with its name: its path below the folder that was given. And what was wrong with arguments.
    """
    names: dict[Path, Path] = {}
    seen: set[Path] = set()
    problems: list[str] = []
    for argument in arguments:
        # A name with brackets is taken literally if such a file exists.
        pattern = None if os.path.lexists(argument) else os.path.expanduser(argument)
        if pattern is None:
            found = _files_at(Path(argument), outside, columns)
        else:
            start = _fixed_part(pattern)
            matches = [Path(match) for match in sorted(glob.glob(pattern, recursive=True))]
            clouds = [path for path in matches if path.is_dir() or path.suffix.lower() in READABLE_SUFFIXES]
            paths = [path for match in clouds for path in _files_at(match, outside, columns)]
            found = {path: path.relative_to(start) for path in paths if not _is_output(path, start, outside, columns)}
        if not found:
            what = "holds no point-cloud file" if pattern is None else "matches no point-cloud file"
            problems.append(f"{argument} {what if pattern is None or _is_pattern(argument) else 'does not exist'}.")
        for path, name in found.items():
            if (real := _real(path)) not in seen:
                seen.add(real)
                names[path] = name
    names = {path: name for path, name in names.items() if not _is_object_table(path)}
    if outside is not None:  # such as the PLY that a run in place made of an E57
        names = {path: name for path, name in names.items() if not _is_made_from(seen, path, outside)}
    return names, problems


def plan_outputs(names: dict[Path, Path], output: Path, one_input: bool) -> dict[Path, Path]:
    """Each input's output. `output` is a file if there is one input and it has a known extension."""
    if one_input and output.suffix.lower() in READABLE_SUFFIXES and not output.is_dir():
        return dict.fromkeys(names, output_name(output))
    if output.exists() and not output.is_dir():
        raise InputError(f"The output {output} must be a folder, but it is a file.")
    outputs = {path: output / output_name(name) for path, name in distinct_names(names).items()}
    for path in _clashing(outputs):  # scan.e57 and scan.ply
        if path.suffix.lower() not in WRITABLE_SUFFIXES:
            outputs[path] = outputs[path].with_name(f"{path.name}.ply")
        elif output_name(path) != path:
            outputs[path] = outputs[path].with_stem(f"{outputs[path].stem}_copc")
    if clashing := _clashing(outputs):
        raise InputError(f"{clashing[0]} and another input would both become {outputs[clashing[0]]}. Rename one.")
    inputs = {_real(path): path for path in names}
    for path, destination in outputs.items():
        if (other := inputs.get(_real(destination), path)) != path:
            raise InputError(f"The output of {path} would overwrite the input {other}. Choose another output folder.")
    return outputs


def check_adjacent_are_kept(outputs: dict[Path, Path], adjacent: Iterable[Path], columns: Columns) -> None:
    """Files that lend a margin are inputs too, unless an earlier run wrote them."""
    lenders = {_real(path) for path in adjacent}
    for source, destination in outputs.items():
        target = _real(destination)
        if target in lenders and target != _real(source) and _is_unlabelled_scan(destination, columns):
            raise InputError(f"The output of {source} would overwrite the adjacent file {destination}. Choose another.")


def distinct_names(names: dict[Path, Path]) -> dict[Path, Path]:
    """The names as they are or, if two agree, all paths below the inputs' common folder."""
    if not _clashing(names):
        return names
    paths = {path: Path(os.path.abspath(path)) for path in names}
    if len({path.anchor for path in paths.values()}) > 1:  # Windows drives share no folder.
        return names
    common = os.path.commonpath([path.parent for path in paths.values()])
    return {path: absolute.relative_to(common) for path, absolute in paths.items()}


def _files_at(path: Path, outside: Path | None, columns: Columns) -> dict[Path, Path]:
    if not path.is_dir():
        return {path: Path(path.name)}
    files, _ = files_below(path)
    return {file: file.relative_to(path) for file in files if not _is_output(file, path, outside, columns)}


def _is_object_table(path: Path) -> bool:
    return path.suffix.lower() == ".csv" and (record := Record.of(path)).source is None and path.name in record.files


def _is_made_from(inputs: set[Path], path: Path, folder: Path) -> bool:
    """Whether `path` lies in the output folder as the output of another of the inputs."""
    source = Record.of(path).source
    if source in (None, path.name) or not _real(path).is_relative_to(_real(folder)):
        return False
    return _real(located(str(source), path.parent)) in inputs


def _is_output(path: Path, start: Path, folder: Path | None, columns: Columns) -> bool:
    """Whether a search from `start` found `path` in the output folder, and it is not one of the user's own scans."""
    return _strays_into(path, start, folder) and not _is_unlabelled_scan(path, columns)


def _is_unlabelled_scan(path: Path, columns: Columns) -> bool:
    try:
        if Record.of(path).why_not_ours(path) is None:
            return False
        with open_cloud(path, columns=columns) as reader:
            return "pred_label" not in next(reader.chunks(1)).fields
    except (InputError, OSError):  # A log, or an output that has more columns than were named.
        return False


def _strays_into(path: Path, start: Path, folder: Path | None) -> bool:
    """Whether a search from `start` found `path` by going down into `folder`."""
    if folder is None or not folder.is_dir():
        return False
    return _real(path).is_relative_to(_real(folder)) and not _real(start).is_relative_to(_real(folder))


def _is_pattern(text: str) -> bool:
    return glob.escape(text) != text


def _fixed_part(pattern: str) -> Path:
    return next((parent for parent in Path(pattern).parents if not _is_pattern(str(parent))), Path())


def _real(path: Path) -> Path:
    """Unlike `Path.resolve`, this does not fail on a loop of links."""
    return Path(os.path.realpath(path))


def _clashing(targets: dict[Path, Path]) -> list[Path]:
    """The keys whose values agree, on a file system that ignores case too."""
    counts = Counter(str(target).casefold() for target in targets.values())
    return [path for path, target in targets.items() if counts[str(target).casefold()] > 1]
