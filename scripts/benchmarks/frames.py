"""What a frame costs beside the model itself, and how well an object's score tells right from wrong.

python scripts/benchmarks/frames.py CHECKPOINT SCENE...

The scenes hold the truth in the checkpoint's instance field. An object is right if its IoU with a true one exceeds 0.5.
"""

import argparse
import time
from typing import Any

import numpy as np
import torch
from scipy.stats import mannwhitneyu

from stratformer import Predictor
from stratformer.data.samples import collate
from stratformer.io import PointCloud, read_cloud


def overhead(predictor: Predictor, cloud: PointCloud, rounds: int = 41) -> str:
    model, preprocessing = predictor.checkpoint.model, predictor.checkpoint.preprocessing
    points = preprocessing.select(cloud, "the frame")
    anchor = points.bounds()[0]
    sample, _ = preprocessing.voxelise(preprocessing.add_heights(points, anchor), anchor)

    @torch.no_grad()
    def model_alone() -> Any:
        return model(collate([sample], model.geometry_builder))

    seconds = np.zeros((rounds, 2, 2))
    for turn, column in np.ndindex(rounds, 2):
        start = time.perf_counter(), time.process_time()
        predictor.predict(cloud) if column else model_alone()
        seconds[turn, :, column] = time.perf_counter() - start[0], time.process_time() - start[1]
    return "\n".join(
        f"{len(cloud):,} points: {whole:.0f} {unit}, geometry and network {alone:.0f}: {whole / alone:.2f} times"
        for unit, (alone, whole) in zip(("ms", "CPU ms"), 1000 * np.median(seconds, axis=0), strict=True)
    )


def ranking(predictor: Predictor, clouds: list[PointCloud]) -> str:
    scores: dict[bool, list[float]] = {True: [], False: []}
    for cloud in clouds:
        result, truth = predictor.predict(cloud), cloud.fields[str(predictor.checkpoint.preprocessing.instance_field)]
        sizes = np.bincount(truth[truth >= 0])
        for found in () if result.objects is None else result.objects:
            common = np.bincount(truth[(result.instance == found["id"]) & (truth >= 0)], minlength=len(sizes))
            scores[bool((2 * common > sizes + found["points"] - common).any())].append(found["score"])
    right, wrong = scores.values()
    auc = mannwhitneyu(right, wrong).statistic / (len(right) * len(wrong)) if right and wrong else np.nan
    return f"{len(right)} right and {len(wrong)} wrong objects: AUC {auc:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("scenes", nargs="+")
    options = parser.parse_args()
    predictor, clouds = Predictor(options.checkpoint, device="cpu"), [read_cloud(path) for path in options.scenes]
    print(overhead(predictor, min(clouds, key=lambda cloud: abs(len(cloud) - 17_000))))
    print(ranking(predictor, clouds))


if __name__ == "__main__":
    main()
