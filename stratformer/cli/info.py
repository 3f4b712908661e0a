"""`stratformer info`: say what a checkpoint needs and how it was made."""

import argparse
import json
from datetime import timedelta
from typing import Any

from stratformer.checkpoint.handover import describe


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="stratformer info", description=__doc__, allow_abbrev=False)
    parser.add_argument("checkpoint", metavar="CKPT", help="a checkpoint file, or airborne")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--allow-import", action="store_true", help="import your own features, to list their fields")
    options = parser.parse_args(argv)
    facts = describe(options.checkpoint, options.allow_import)
    if options.json:
        print(json.dumps({"format_version": 1, **facts}, indent=2))
    else:
        print(*(f"{name:<16}{text}" for name, text in _lines(facts).items() if text), sep="\n")
    return 0


def _lines(facts: dict[str, Any]) -> dict[str, Any]:
    fields, unit, seconds = facts["fields"], facts["unit"], facts["training_seconds"]
    classes = zip(facts["classes"], facts["codes"], strict=True)
    scores = {name: value for name, value in facts["scores"].items() if value is not None}
    return {
        "model": f"{facts['model']}, with the backbone {facts['backbone']}",
        "classes": ", ".join(f"{name} ({code}{', objects' * (name in facts['things'])})" for name, code in classes),
        "required fields": "unknown without --allow-import" if fields is None else ", ".join(["x", "y", "z", *fields]),
        "unit": "not recorded, and taken for metres" if unit is None else "metre" if unit == 1 else f"{unit:g} m",
        "up axis": facts["up_axis"],
        "voxel size": f"{facts['voxel_size']:g}",
        "objects": ", ".join(f"{name}={value}" for name, value in facts["instances"].items()),
        "val scores": ", ".join(f"{name} {value:.3f}" for name, value in scores.items()) or "not recorded",
        "training scans": facts["training_scans"],
        "training time": "not recorded" if seconds is None else str(timedelta(seconds=round(seconds))),
        "version": facts["version"] and f"stratformer {facts['version']}",
        "licence": facts["licence"],
        "own classes": facts["own_classes"] and f"{', '.join(facts['own_classes'])} (these need --allow-import)",
        "SHA-256": facts["sha256"],
        "exported from": facts["exported_from"],
        "tuned from": f"\n{'and that from':<16}".join(
            f"{each['name']} ({each['sha256']})" for each in facts["lineage"]
        ),
    }
