"""Whether doubt, by which the check page sorts, ranks tiles by their error.

stratformer predict airborne surveys/val -o OUT
python scripts/benchmarks/doubt.py OUT surveys/MANIFEST.tsv

The manifest's `meaning` says which classes each true code allows, as in "1=other|vegetation 2=ground". A point is
wrong if its predicted class is none of them. Files are also cut into squares, which stand for the tiles of one survey.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from stratformer.io import read_cloud
from stratformer.survey.status import read_status

LEAST_POINTS = 500


def wrong_points(truth: np.ndarray, predicted: np.ndarray, codes: dict[str, int], meaning: str) -> np.ndarray:
    """1 or 0 for each point, and NaN where the truth says nothing."""
    wrong = np.full(len(truth), np.nan)
    for true_codes, names in (entry.split("=") for entry in meaning.split()):
        rows = np.isin(truth, list(map(int, true_codes.split(",")))) & (predicted >= 0)
        wrong[rows] = ~np.isin(predicted[rows], [codes[name] for name in names.split("|") if name in codes])
    return wrong


def describe(what: str, pairs: list[tuple[float, float]]) -> str:
    doubt, error = np.array(sorted(pairs)).T
    quarter = max(len(pairs) // 4, 1)
    return (
        f"{len(pairs)} {what}: rank correlation {spearmanr(doubt, error).statistic:.2f}; error of the most doubtful "
        f"quarter {error[-quarter:].mean():.1%}, of the least doubtful {error[:quarter].mean():.1%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--side", type=float, default=100, help="of a square, in the files' unit")
    options = parser.parse_args()
    with options.manifest.open(encoding="utf-8") as stream:
        meanings = {Path(row["file"]).name: row["meaning"] for row in csv.DictReader(stream, delimiter="\t")}

    files, squares = [], []
    for tile in read_status(options.folder):
        if tile.state != "finished" or tile.summary is None:
            raise SystemExit(f"{tile.output} is {tile.state}: {tile.reason}")
        cloud, codes = read_cloud(tile.output), {item["name"]: item["code"] for item in tile.summary.classes}
        predicted, doubt = cloud.fields["pred_label"], 1 - cloud.fields["pred_score"]
        wrong = wrong_points(cloud.fields["classification"], predicted, codes, meanings[tile.output.name])
        files.append((tile.summary.doubt, float(np.nanmean(wrong))))
        print(f"{tile.output.name}: doubt {files[-1][0]:.1%}, error {files[-1][1]:.1%}")
        square = (cloud.xyz[:, :2] - cloud.xyz[:, :2].min(axis=0)) // options.side @ [1e6, 1]
        for rows in ((square == key) & (predicted >= 0) for key in np.unique(square)):
            if np.isfinite(wrong[rows]).sum() >= LEAST_POINTS:
                squares.append((float(doubt[rows].mean()), float(np.nanmean(wrong[rows]))))
    print(describe("files", files), describe(f"squares of {options.side:g}", squares), sep="\n")


if __name__ == "__main__":
    main()
