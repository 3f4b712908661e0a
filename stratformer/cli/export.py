"""`stratformer export`: copy a checkpoint without its training state."""

import argparse
from dataclasses import fields
from pathlib import Path

from stratformer.checkpoint.handover import export
from stratformer.checkpoint.settings import InstanceSettings


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="stratformer export", description=__doc__, allow_abbrev=False)
    parser.add_argument("path", metavar="CKPT", help="a checkpoint file, or airborne")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="the checkpoint to write")
    parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")
    parser.add_argument("--allow-import", action="store_true", help="import the classes of your own that it names")
    stored = parser.add_argument_group("settings to store, as in `stratformer predict`; null switches one off")
    for setting in fields(InstanceSettings):
        stored.add_argument(f"--{setting.name.replace('_', '-')}", type=_value, default=argparse.SUPPRESS, metavar="X")
    options = parser.parse_args(argv)
    export(**vars(options))
    print(f"Wrote {options.output}: {options.output.stat().st_size / 1e6:.1f} MB.")
    return 0


def _value(text: str) -> str | None:
    return None if text in ("null", "none") else text
