"""Puts the terrain network into the feature slot."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from stratformer.data.features.base import Feature, Lookup
from stratformer.data.features.terrain.cells import MOST_COUNTED
from stratformer.data.features.terrain.network import TerrainNetwork
from stratformer.data.features.terrain.sheets import MARGIN, Sheets
from stratformer.data.features.terrain.surface import Judge
from stratformer.errors import InputError
from stratformer.settings import Count, Positive, settings

SHIPPED_WEIGHTS = Path(__file__).with_name("weights.ckpt")
_STRATA = (-0.5, 0.145, 0.305)  # metres: they part outliers, the ground, grass and the rest


@settings()
class Terrain(Feature):
    """The height above the terrain and below the canopy, the density, the slope and the terrain network's beliefs.

    Args:
        weights: a file with the `state_dict` of a `TerrainNetwork`; by default that of the `airborne` model.
        views: how many turned copies of the raster vote.
        face_odds: the most by which an unbroken surface shifts a cell's odds of ground against roof; 1 for none.
    """

    weights: str | None = None
    views: Annotated[Count, Field(le=4)] = 2
    face_odds: Annotated[Positive, Field(ge=1)] = 30.0

    channels: ClassVar[int] = 13
    coarse_strata: ClassVar[tuple[int, ...]] = (1,)
    needs_metres: ClassVar[bool] = True
    paths: ClassVar[tuple[str, ...]] = ("weights",)

    def fit(self, pieces: Iterable[np.ndarray], anchor: np.ndarray) -> Lookup:
        return Sheets(Judge(self._network, self.views, self.face_odds), pieces, anchor)

    def reach(self, voxel_size: float) -> float:
        return MARGIN

    def strata(self, values: np.ndarray) -> np.ndarray:
        height = np.ascontiguousarray(values[:, 0])
        return np.stack([height > edge for edge in _STRATA]).sum(axis=0, dtype=np.uint8)

    def encode(self, values: np.ndarray, xyz: np.ndarray, voxel_size: float) -> np.ndarray:
        (height, below_top, count, slope), beliefs = values.T[:4], values.T[4:]
        lengths = np.arcsinh([height * 12, height / 2, below_top * 4, slope * 4]) / 2
        _, ground, _, building, noise = np.log((beliefs + 0.002) / (1.002 - beliefs)) / 4
        return np.stack([*lengths, count / MOST_COUNTED, *(2 * beliefs), ground, building, noise], axis=1)

    def state_dict(self) -> Mapping[str, Tensor]:
        return {name: tensor for name, tensor in self._network.state_dict().items() if tensor.is_floating_point()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.__dict__["_network"] = _network_with(state)

    @cached_property
    def _network(self) -> TerrainNetwork:
        path = self.weights or SHIPPED_WEIGHTS
        try:
            return _network_with(torch.load(path, map_location="cpu", weights_only=True))
        except (OSError, EOFError, RuntimeError, TypeError, pickle.UnpicklingError) as error:
            raise InputError(
                f"{path} cannot be read as the weights of a terrain network ({type(error).__name__}). "
                "Leave `weights` out of data.features to use the shipped ones."
            ) from error


def _network_with(state: Mapping[str, Tensor]) -> TerrainNetwork:
    with torch.random.fork_rng(devices=[]):  # The initial weights must not disturb a run's random numbers.
        network = TerrainNetwork()
    network.load_state_dict(state)
    return network.eval().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
