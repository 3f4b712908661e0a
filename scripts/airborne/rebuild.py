"""Rebuilds the shipped `airborne` model. After an interruption, the same command continues.

    python scripts/airborne/rebuild.py DATA OUT

DATA holds surveys/ and lidarhd/. The results are OUT/weights.ckpt, which belongs in stratformer/data/features/terrain/,
and OUT/airborne.ckpt, which belongs in stratformer/checkpoint/shipped/.
"""

from __future__ import annotations

import argparse
import json
import shutil
from dataclasses import replace
from pathlib import Path

import laspy
import numpy as np
import torch
from relief import spread
from scenes import choose_survey, generated_scene, real_scene
from surveys import ANYTHING, BUILDING, OTHER, SINGLE_RETURN, Scene, Survey, read_surveys
from terrain_training import train_terrain

from stratformer._files import atomic_path
from stratformer.checkpoint.handover import export
from stratformer.data.features.terrain.network import KINDS
from stratformer.evaluation import evaluate
from stratformer.training import train

_LOGIT_OFFSETS = (-0.3, 0.7, 0.0, 0.8, 0.0)  # of KINDS; chosen on the val splits
_CODES = (1, 2, 5, 6, 7)  # of KINDS
_PARTIAL = 200  # A point of several possible classes has this code plus their bits.
_CREDIT = (
    "Trained on data of IGN (Licence Ouverte 2.0), Actueel Hoogtebestand Nederland (CC BY 4.0 or freer), NEON (CC0) "
    "and Natural Resources Canada (Open Government Licence - Canada). Keep this credit."
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--terrain-steps", type=int, default=22000)
    parser.add_argument("--scenes", type=int, default=480, help="how many the transformer trains on")
    parser.add_argument("overrides", nargs="*", help="for `stratformer train`")
    options = parser.parse_intermixed_args()
    out, surveys = options.out.resolve(), read_surveys(options.data)
    (out / "scenes/train").mkdir(parents=True, exist_ok=True)

    if not (terrain := out / "weights.ckpt").exists():
        network = train_terrain(surveys, options.terrain_steps, out / "terrain_state.pt")
        with atomic_path(terrain) as partial:
            torch.save(dict(network.state_dict()), partial)

    for number in range(options.scenes):
        if not (path := out / f"scenes/train/{number:03}.laz").exists():
            write_scene(make_scene(surveys, number), path)
    shutil.copytree(options.data / "lidarhd/val", out / "scenes/val", dirs_exist_ok=True, copy_function=shutil.copyfile)

    sets = {bits: [name for index, name in enumerate(KINDS) if bits >> index & 1] for bits in range(1, ANYTHING)}
    partial_codes = ",".join(f"{_PARTIAL + bits}:[{','.join(names)}]" for bits, names in sets.items() if len(names) > 1)
    weights = json.dumps(str(terrain), ensure_ascii=False)
    settings = [
        *("experiment=airborne", f"data.root={out / 'scenes'}", f"data.cache_dir={out / 'cache'}", "logger=csv"),
        f"data.recode=[{{codes:{{{partial_codes}}}}}]",
        f"data.features.0={{kind:terrain,face_odds:1,weights:{weights}}}",
        *(f"run_dir={out / 'run'}", "checkpoint_every_steps=500", "validation.report=last"),
        *("optimizer._target_=muon.MuonAndAdam", "trainer.max_steps=14000"),
        f"resume={(out / 'run/checkpoints/last.ckpt').exists()}",
    ]
    train([*settings, *options.overrides])
    assemble(out, [survey.content_hash for survey in surveys])


def assemble(out: Path, trained_on: list[str]) -> None:
    checkpoint = export(out / "run/checkpoints/last.ckpt", out / "airborne.ckpt", overwrite=True)
    features = "terrain", *checkpoint.preprocessing.features[1:]  # with the rules for faces, and without a path
    checkpoint.preprocessing = replace(checkpoint.preprocessing, features=features)
    checkpoint.model.head[-1].bias.data += torch.tensor(_LOGIT_OFFSETS)
    checkpoint.trained_on = trained_on  # the surveys, not their changed copies, so that `evaluate` knows them
    checkpoint.run["licence"] = _CREDIT
    checkpoint.save(out / "airborne.ckpt")
    metrics = evaluate(out / "airborne.ckpt", split="val", data={"root": str(out / "scenes")})
    checkpoint.scores = {name: metrics[name] for name in checkpoint.scores}
    checkpoint.save(out / "airborne.ckpt")


def make_scene(surveys: list[Survey], number: int) -> Scene:
    """Mostly dense and real, where the transformer has most to add to the terrain network."""
    rng = np.random.default_rng([3, number])
    density = spread(rng, *[(0.18, 1.2), (1.2, 8), (8, 60)][rng.choice(3, p=[0.28, 0.17, 0.55])])
    survey = choose_survey(rng, surveys, density, favour_towns=True)
    density = min(density, max(1.2, 1.2 * survey.density))
    side = 155 * density**-0.27
    if rng.random() < 0.13:
        return generated_scene(rng, side, density)
    scene = real_scene(rng, survey, side, density, change=rng.choice([0.25, 1]))
    if survey.name == "fr_campus":  # Parts of its facades are labelled other.
        scene.kinds[(scene.kinds == OTHER) & (scene.height > 3)] |= BUILDING
    if rng.random() < 0.3:
        scene.returns[:] = SINGLE_RETURN
    return scene


def write_scene(scene: Scene, path: Path) -> None:
    codes = _PARTIAL + np.arange(ANYTHING + 1, dtype=np.uint8)
    codes[1 << np.arange(len(KINDS))], codes[ANYTHING] = _CODES, 0
    file = laspy.create(point_format=6, file_version="1.4")
    file.x, file.y, file.z = scene.x, scene.y, scene.terrain + scene.height
    file.number_of_returns, file.return_number = divmod(scene.returns, 16)
    file.classification = codes[scene.kinds]
    with atomic_path(path) as partial, partial.open("wb") as stream:
        file.write(stream, do_compress=True)


if __name__ == "__main__":
    main()
