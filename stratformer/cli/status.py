"""`stratformer status`: say what is finished in an output folder of `predict`."""

import argparse
import json
from collections import Counter
from dataclasses import asdict
from typing import get_args

from stratformer.survey.records import VERSION
from stratformer.survey.status import State, read_status


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="stratformer status",
        description="List the finished, failed, stale and missing outputs. The exit status is 0 if all are finished.",
        allow_abbrev=False,
    )
    parser.add_argument("folder", metavar="OUT", help="the output folder of `stratformer predict`")
    parser.add_argument("--json", action="store_true", help="also give each output's points, classes and doubt")
    options = parser.parse_args(argv)
    tiles = read_status(options.folder)
    found = Counter(tile.state for tile in tiles)
    counts = {state: found[state] for state in get_args(State)}
    if options.json:
        print(
            json.dumps({"version": VERSION, "counts": counts, "files": list(map(asdict, tiles))}, default=str, indent=1)
        )
    else:
        for tile in sorted(tiles, key=lambda tile: tile.state != "finished"):
            print(f"{tile.state:<9}{tile.output}{tile.reason and ': '}{tile.reason}")
        print(", ".join(f"{count:,} {state}" for state, count in counts.items() if count))
    return 0 if counts["finished"] == len(tiles) else 1
