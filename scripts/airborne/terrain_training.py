"""Trains the terrain network. Scene k and the batch of step k depend on k alone, so a run can be resumed."""

from __future__ import annotations

import functools
from pathlib import Path

import numpy as np
import torch
from muon import Muon
from relief import spread
from scenes import choose_survey, generated_scene, open_land, real_scene, stepped_town
from scipy import ndimage
from surveys import BUILDING, GROUND, NOISE, OTHER, VEGETATION, Survey, nearest_level
from torch import Tensor

from stratformer.data.features.terrain import cells, network
from stratformer.data.features.terrain.evidence import evidence, opening

_CROP, _BATCH = 96, 6
_POOL = 128  # Crops come from the latest so many scenes.
_STEPS_PER_SCENE = 2
_SAVE_EVERY = 250


def make_raster(surveys: list[Survey], number: int) -> tuple[Tensor, ...]:
    """The network's three inputs, and each candidate's possible classes and weight in the loss."""
    rng = np.random.default_rng([1, number])
    density = spread(rng, 0.17, 1.5) if rng.random() < 0.62 else spread(rng, 1.5, 35)
    side = 320 if density < 0.4 else 224 if density < 1.2 else 176 if density < 3.5 else 128 if density < 9 else _CROP
    make = (real_scene, stepped_town, generated_scene, open_land)[rng.choice(4, p=[0.42, 0.2, 0.33, 0.05])]
    if make is open_land:
        side, density = 256, spread(rng, 0.5, 10)
    source = [choose_survey(rng, surveys, density)] if make in (real_scene, stepped_town) else []
    scene = make(rng, *source, side - 0.5, density)
    keys = cells.pack(*map(cells.centimetres, (scene.x, scene.y, scene.terrain + scene.height)))
    order = np.argsort(keys)
    raster, places = cells.rasterise(keys[order], (side, side))
    chosen, occupied = scene.take(order[places]), raster.counts > 0
    # A mistake costs the error that it causes in the terrain: an object's height, or how far the ground stands out.
    level = nearest_level(chosen.x[0], chosen.y[0], chosen.terrain[0], np.ones(len(chosen.x[0]), bool))
    prominence = np.abs(level - ndimage.uniform_filter(level, 9, mode="nearest"))[
        chosen.x[0].astype(int), chosen.y[0].astype(int)
    ]
    cost = np.where(
        chosen.kinds & GROUND, 1 + 1.5 * prominence.clip(max=3), 0.7 + np.abs(chosen.height).clip(max=10) / 6
    )
    cost[chosen.kinds == NOISE] *= 1.5
    chosen.kinds[((chosen.kinds & (OTHER | VEGETATION)) > 0) & (chosen.height < 0.15)] |= GROUND
    # A roof that fills the scene cannot be told from a field, and would teach that fields are roofs.
    x, y, z = chosen.x[0], chosen.y[0], chosen.terrain[0] + chosen.height[0]
    beneath = opening(nearest_level(x, y, z, chosen.kinds[0] != NOISE), 96)[x.astype(int), y.astype(int)]
    chosen.kinds[(chosen.kinds == BUILDING) & (z < beneath + 1)] |= GROUND
    kinds, weights = np.full((3, side, side), 255, np.uint8), np.zeros((3, side, side), np.float32)
    kinds[:, occupied], weights[:, occupied] = chosen.kinds, cost
    # Sparse scenes have fewer candidates, but matter as much.
    shares = np.array([1, 0.5, 0.4], np.float32)[:, None, None]
    weights *= cells.distinct(raster.counts) * shares * (1 + 1 / density) ** 0.7
    inputs = evidence(raster).half()[None].contiguous(memory_format=torch.channels_last)[0]
    return inputs, *map(torch.from_numpy, (raster.points, occupied, kinds, weights))


def _loss(logits: Tensor, kinds: Tensor, weights: Tensor) -> Tensor:
    """For [n, classes]: whether each is ground, and with less weight, which class it is."""
    probabilities = logits.T.contiguous().softmax(0)
    possible = (kinds >> torch.arange(len(network.KINDS))[:, None] & 1).float()
    ground = probabilities[network.GROUND]
    right_side = torch.where(kinds == int(GROUND), ground, torch.where(possible[network.GROUND] > 0, 1, 1 - ground))
    losses = -(right_side + 1e-6).log() - 0.4 * ((probabilities * possible).sum(0) + 1e-6).log()
    return (losses * weights).sum() / (_BATCH * _CROP**2)


def train_terrain(surveys: list[Survey], steps: int, state_file: Path) -> network.TerrainNetwork:
    torch.manual_seed(0)
    model = network.TerrainNetwork().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    hidden = {name: p for name, p in model.named_parameters() if p.ndim == 4 and len(p) != 3 * len(network.KINDS)}
    others = [p for name, p in model.named_parameters() if name not in hidden]
    rates = (0.015, 0.006)
    optimisers = [Muon(list(hidden.values()), rates[0], 0.03), torch.optim.AdamW(others, rates[1], weight_decay=0.0)]
    parts, done = [model, *optimisers], 0
    if state_file.exists():
        done, states = torch.load(state_file)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
    raster = functools.lru_cache(2 * _POOL)(functools.partial(make_raster, surveys))
    recent = []
    for step in range(done, steps):
        rng, newest = np.random.default_rng([2, step]), step // _STEPS_PER_SCENE + _POOL // 4
        crops = []
        for number in rng.integers(max(0, newest - _POOL), newest, _BATCH).tolist():
            x, y = rng.integers(-16, raster(number)[0].shape[-1] - _CROP + 17, 2).clip(
                0, raster(number)[0].shape[-1] - _CROP
            )
            crops.append([part[..., x : x + _CROP, y : y + _CROP] for part in raster(number)])
        inputs = torch.stack([crop.pop(0).permute(1, 2, 0) for crop in crops]).permute(0, 3, 1, 2)
        points, occupied, kinds, weights = map(torch.stack, zip(*crops, strict=True))
        counted = weights.permute(0, 2, 3, 1).flatten().nonzero()[:, 0]
        targets = [part.permute(0, 2, 3, 1).flatten()[counted] for part in (kinds, weights)]
        guess, answer = (
            _loss(logits.permute(0, 3, 4, 1, 2).flatten(0, 3).index_select(0, counted), *targets)
            for logits in model(inputs.float(), points, occupied)
        )
        model.zero_grad()
        (0.5 * guess + answer).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimiser, rate in zip(optimisers, rates, strict=True):
            optimiser.param_groups[0]["lr"] = rate * min((step + 1) / 50, 1, (1 - step / steps) / 0.65)
            optimiser.step()
        recent.append([guess.item(), answer.item()])
        if (step + 1) % _SAVE_EVERY == 0 or step + 1 == steps:
            torch.save((step + 1, [part.state_dict() for part in parts]), state_file.with_suffix(".partial"))
            state_file.with_suffix(".partial").replace(state_file)
            print(
                f"terrain: step {step + 1} of {steps}, losses {np.mean(recent, 0).round(4)}",
                flush=True,
            )
            recent.clear()
    return model.eval()
