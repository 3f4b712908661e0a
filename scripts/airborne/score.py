"""Prints the model card's table: the scores on surveys/val, as bench/survey_scores.py defines them.

python scripts/airborne/score.py SHARED [CHECKPOINT]
"""

import argparse
import csv
import runpy
from pathlib import Path

import laspy
import numpy as np

from stratformer import Predictor

# Terrain error and ground error of PDAL 2.10's ELM and then SMRF, at their defaults, as published with the data.
_SMRF = {
    "fr_house": (0.605, 0.152),
    "bl_stbarth": (0.207, 0.009),
    "fr_sparse_city": (1.460, 0.073),
    "isprs_11": (1.216, 0.094),
    "isprs_21": (2.460, 0.024),
    "isprs_23": (0.746, 0.056),
    "isprs_31": (0.857, 0.035),
    "isprs_41": (1.889, 0.060),
    "isprs_51": (0.540, 0.061),
    "isprs_53": (1.062, 0.047),
    "isprs_71": (0.938, 0.039),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shared", type=Path, help="the folder that holds data/ and bench/")
    parser.add_argument("checkpoint", nargs="?", default="airborne")
    options = parser.parse_args()
    score = runpy.run_path(str(options.shared / "bench/survey_scores.py"))["scores"]
    with (options.shared / "data/surveys/MANIFEST.tsv").open(encoding="utf-8") as table:
        meanings = {row["file"]: row["meaning"] for row in csv.DictReader(table, delimiter="\t")}
    predictor, results = Predictor(options.checkpoint), {}
    print("| file | terrain error, m | SMRF's | ground error | SMRF's | building | vegetation |\n" + "|---" * 7 + "|")
    for name, (terrain, ground) in _SMRF.items():
        file = laspy.read(options.shared / f"data/surveys/val/{name}.laz")
        returns = {field: np.asarray(file[field]) for field in ("return_number", "number_of_returns")}
        labels = predictor.predict(file.xyz, **returns).label  # type: ignore[arg-type]
        ours = results[name] = score(file.xyz, np.asarray(file.classification), labels, meanings[f"val/{name}.laz"])
        ious = f"{ours['building']:.2f} | {ours['vegetation']:.2f}".replace("nan", "")
        errors = f"{ours['terrain_m']:.2f} | {terrain:.2f} | {ours['ground_error']:.1%} | {ground:.1%}"
        print(f"| `{name}` | {errors} | {ious} |")
    ratios = np.array([(ours["terrain_m"] + 0.05) / (_SMRF[name][0] + 0.05) for name, ours in results.items()])
    print(f"terrain error over SMRF's: {np.exp(np.log(ratios).mean()):.3f}; no worse on {(ratios <= 1).sum()} files")
    print(f"ISPRS ground error: {np.mean([results[name]['ground_error'] for name in _SMRF if 'isprs' in name]):.2%}")
    for kind in ("building", "vegetation"):
        print(f"{kind} IoU: {np.nanmean([ours[kind] for ours in results.values()]):.3f}")


if __name__ == "__main__":
    main()
