"""`stratformer view`: write an HTML page that shows a point cloud."""

import argparse
import webbrowser
from pathlib import Path
from typing import Any

import numpy as np

from stratformer.cli._messages import plain_warnings
from stratformer.errors import InputError
from stratformer.io import CloudReader, open_cloud
from stratformer.viz.viewer import MAX_POINTS, write_view

_AXES = {sign + name: tuple(np.eye(3)[axis] * int(sign + "1")) for axis, name in enumerate("xyz") for sign in ("", "-")}


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    output = _output_path(options.file, options.output)
    with plain_warnings():
        reader = open_cloud(options.file, columns=options.columns)
        settings = _settings_of(options.checkpoint) if options.checkpoint else {}
        for key in ("label_field", "instance_field"):
            if name := getattr(options, key):
                settings[key] = _existing_field(reader, name)
        if options.up:
            settings["up"] = _AXES[options.up]
        print(write_view(reader, output, max_points=options.max_points, **settings))
    print(f"Open {output.resolve()}")
    if options.open:
        webbrowser.open(output.resolve().as_uri())
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stratformer view", description="Write one HTML page that shows a point cloud and works offline."
    )
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="a point cloud, with or without predictions")
    add("-o", "--output", type=Path, help="the page, or a folder for it (default: FILE with the extension .html)")
    add("--checkpoint", type=Path, help="take class names, fields and the up axis from this checkpoint")
    add("--max-points", type=int, default=MAX_POINTS, metavar="N", help="sample larger clouds (default: %(default)s)")
    add("--label-field", metavar="NAME", help="the field with the true classes, if it has an unusual name")
    add("--instance-field", metavar="NAME", help="the field with the true objects, if it has an unusual name")
    add("--up", choices=list(_AXES), metavar="AXIS", help="x, y or z (the default); reversed as in --up=-y")
    add("--columns", metavar="NAMES", help="names for the columns of a file without a header, such as 'x y z label'")
    add("--open", action="store_true", help="open the page in the default browser")
    return parser


def _output_path(source: Path, given: Path | None) -> Path:
    if given is None or given.is_dir() or not given.suffix:
        return (given or source.parent) / f"{source.stem}.html"
    if given.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The page must be an .html file or a folder, not {given}.")
    return given


def _existing_field(reader: CloudReader, name: str) -> str:
    fields = next(reader.chunks(1)).fields
    if name not in fields:
        raise InputError(f"{reader.path} has no field {name!r}. Its fields are: {', '.join(fields) or 'none'}.")
    return name


def _settings_of(checkpoint: Path) -> dict[str, Any]:
    # These load torch, which viewing does not need otherwise.
    from stratformer.checkpoint.format import read_checkpoint_file
    from stratformer.data.classes import ClassMap
    from stratformer.data.preprocessing import Preprocessing

    stored = read_checkpoint_file(checkpoint)["stratformer"]
    preprocessing = Preprocessing.from_dict(stored["preprocessing"])
    return {
        "classes": ClassMap.from_dict(stored["classes"]),
        "label_field": preprocessing.label_field,
        "instance_field": preprocessing.instance_field,
        "up": _AXES["z"] if preprocessing.rotation is None else tuple(preprocessing.rotation[2]),
    }
