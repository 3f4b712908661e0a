"""`stratformer view`: write an HTML page that shows a point cloud, or a whole labelled folder."""

import argparse
import webbrowser
from pathlib import Path
from typing import Any

import numpy as np

from stratformer._files import check_output
from stratformer.errors import InputError
from stratformer.io import CloudReader, open_cloud
from stratformer.settings import require
from stratformer.viz.check_page import VIEWS, write_check_page
from stratformer.viz.colourings import Colouring
from stratformer.viz.viewer import MAX_POINTS, write_view

_AXES = {sign + name: tuple(np.eye(3)[axis] * int(sign + "1")) for axis, name in enumerate("xyz") for sign in ("", "-")}


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    output = _output_path(options.file, options.output)
    check_output(output, options.overwrite)
    settings = _settings_of(options.checkpoint, options.allow_import) if options.checkpoint else {}
    given = {"label_field": options.label_field, "instance_field": options.instance_field, "up": _AXES.get(options.up)}
    settings |= {key: value for key, value in given.items() if value} | {"max_points": options.max_points}
    print((_view_folder if options.file.is_dir() else _view_file)(options, output, settings))
    print(f"Open {output.resolve()}")
    if options.open:
        webbrowser.open(output.resolve().as_uri())
    return 0


def _view_file(options: argparse.Namespace, output: Path, settings: dict[str, Any]) -> str:
    with open_cloud(options.file, columns=options.columns) as reader:
        require(options.views is None, f"--views is for a labelled folder, and {options.file} is a file.")
        _check_fields(reader, options)
        if options.feature_colours:
            settings |= {"extra": [_feature_colours(reader, options)], "first": "Features"}
        return write_view(reader, output, **settings)


def _view_folder(options: argparse.Namespace, output: Path, settings: dict[str, Any]) -> str:
    from stratformer.survey.status import read_status

    require(not options.feature_colours, "--feature-colours is for one file. For a folder, pass it to predict.")
    require(not options.columns, "--columns is for one file. Labelled files name their columns.")
    tiles = read_status(options.file)
    if finished := next((tile for tile in tiles if tile.state == "finished"), None):
        _check_fields(open_cloud(finished.output), options)
    views = VIEWS if options.views is None else options.views
    return write_check_page(options.file, tiles, output, views=views, **settings)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stratformer view",
        description="Write one offline HTML page: a cloud in 3D, or a map of a labelled folder.",
    )
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="a point cloud, or the folder into which predict wrote")
    add("-o", "--output", type=Path, help="the page, or a folder for it (default: FILE as .html, or FILE/check.html)")
    add("--overwrite", action="store_true", help="replace the page if it exists")
    add("--checkpoint", help="take class names, fields and the up axis from this checkpoint")
    add("--allow-import", action="store_true", help="import the own classes that it names, which runs their code")
    add("--feature-colours", action="store_true", help="run it, and colour by its features' principal components")
    add("--max-points", type=int, default=MAX_POINTS, metavar="N", help="sample larger clouds (default: %(default)s)")
    add("--views", type=int, metavar="N", help=f"of a folder, hold the N most doubtful tiles in 3D (default: {VIEWS})")
    add("--label-field", metavar="NAME", help="the field with the true classes, if it has an unusual name")
    add("--instance-field", metavar="NAME", help="the field with the true objects, if it has an unusual name")
    add("--up", choices=list(_AXES), metavar="AXIS", help="x, y or z (the default); reversed as in --up=-y")
    add("--columns", metavar="NAMES", help="names for the columns of a file without a header, such as 'x y z label'")
    add("--open", action="store_true", help="open the page in the default browser")
    return parser


def _output_path(source: Path, given: Path | None) -> Path:
    if source.is_dir() and (given is None or given.is_dir() or not given.suffix):
        return (given or source) / "check.html"
    if given is None or given.is_dir() or not given.suffix:
        return (given or source.parent) / f"{source.stem}.html"
    if given.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The page must be an .html file or a folder, not {given}.")
    return given


def _check_fields(reader: CloudReader, options: argparse.Namespace) -> None:
    for name in filter(None, (options.label_field, options.instance_field)):
        if name not in (fields := next(reader.chunks(1)).fields):
            raise InputError(f"{reader.path} has no field {name!r}. Its fields are: {', '.join(fields) or 'none'}.")


def _feature_colours(reader: CloudReader, options: argparse.Namespace) -> Colouring:
    from stratformer.inference import Predictor
    from stratformer.inference.colours import principal_colours

    require(bool(options.checkpoint), "--feature-colours needs the model whose features to show. Add --checkpoint.")
    predictor = Predictor(options.checkpoint, allow_import=options.allow_import, up=options.up, progress=True)
    features = predictor.predict(reader.read(), features=True).features
    assert features is not None
    return Colouring("Features", "rgb", principal_colours(features))


def _settings_of(checkpoint: str, allow_import: bool) -> dict[str, Any]:
    # These load torch, which viewing does not need otherwise.
    from stratformer.checkpoint.format import read_description
    from stratformer.data.classes import ClassMap
    from stratformer.data.preprocessing import Preprocessing

    stored = read_description(checkpoint, allow_import)
    preprocessing = Preprocessing.from_dict(stored["preprocessing"])
    return {
        "classes": ClassMap.from_dict(stored["classes"]),
        "label_field": preprocessing.label_field,
        "instance_field": preprocessing.instance_field,
        "up": _AXES["z"] if preprocessing.rotation is None else tuple(preprocessing.rotation[2]),
    }
