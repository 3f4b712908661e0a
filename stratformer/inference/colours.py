"""Shows a backbone's features as colour: their first three principal components become red, green and blue."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

_KEPT_CHANNELS = 24
_FITTED_ROWS = 100_000


def principal_colours(features: np.ndarray) -> np.ndarray:
    """uint8 [N, 3] for `features` [N, C]. A row of zeros, which the model did not see, is black."""
    return fit_colours(features)(features)


def fit_colours(sample: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """A function like `principal_colours` whose components and range are those of `sample` [n, C]."""
    sample = sample[:: len(sample) // _FITTED_ROWS + 1]
    if not len(sample := sample[sample.any(axis=1)]):
        return lambda features: np.zeros((len(features), 3), np.uint8)
    axes = _principal_axes(torch.from_numpy(sample), 3).numpy()[:, np.arange(3) % sample.shape[1]]
    low, high = np.quantile(sample @ axes, [0.02, 0.98], axis=0)

    def colours(features: np.ndarray) -> np.ndarray:
        shades = ((features @ axes - low) / np.maximum(high - low, 1e-12)).clip(0, 1)
        return np.rint(255 * shades * features.any(axis=1, keepdims=True)).astype(np.uint8)

    return colours


class Narrowing:
    """Keeps the directions in which the first tiles' features vary most, so that a large scan's fit on disk."""

    def __init__(self) -> None:
        self._axes: torch.Tensor | None = None

    def __call__(self, features: torch.Tensor) -> torch.Tensor:
        if self._axes is None:
            self._axes = _principal_axes(features, _KEPT_CHANNELS)
        return features @ self._axes


def _principal_axes(features: torch.Tensor, count: int) -> torch.Tensor:
    """[C, at most `count`], by falling variance. Each points where its largest entry is positive."""
    centred = (features - features.mean(dim=0)).cpu().double()
    axes = torch.linalg.eigh(centred.T @ centred).eigenvectors.flip(1)[:, :count]
    return (axes * axes.gather(0, axes.abs().argmax(dim=0, keepdim=True)).sign()).to(features)
