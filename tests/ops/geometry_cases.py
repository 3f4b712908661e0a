"""Awkward point clouds, quadratic definitions to compare with, and a fixture for each way that geometry can run."""

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

from stratformer.ops import native


def use_kernels(name, monkeypatch):
    """Run on one instruction set, or as an installation without the compiled library ("plain")."""
    if name == "plain":
        monkeypatch.setattr(native, "available", lambda: False)
    elif name in native.supported_isas():
        monkeypatch.setenv("STRATFORMER_CPU_ISA", name)
    else:
        pytest.skip(f"this processor or build has no {name}")


@pytest.fixture(params=["plain", *native.ISAS])
def kernels(request, monkeypatch):
    use_kernels(request.param, monkeypatch)
    return request.param


def _with_outliers(rng, size):
    return rng.random((size, 3)) * np.where(rng.random((size, 1)) < 0.05, rng.choice([-1e30, 1e7], (size, 1)), 1)


SHAPES = {
    "cube": lambda rng, size: rng.random((size, 3)),
    "lattice": lambda rng, size: rng.integers(0, 7, (size, 3)) / 8,
    "millimetres": lambda rng, size: rng.integers(0, 12, (size, 3)) * 0.001 + 0.8,
    "copies": lambda rng, size: rng.random((3, 3))[rng.integers(0, 3, size)],
    "line": lambda rng, size: np.arange(size)[:, None] * np.array([0.0, 0.125, 0.0]),
    "clusters": lambda rng, size: rng.normal(size=(size, 3)) * 10.0 ** rng.integers(-4, 2, (size, 1)),
    "outliers": _with_outliers,
}


def cloud(shape, sizes, seed=0):
    rng = np.random.default_rng(seed)
    xyz = np.concatenate([SHAPES[shape](rng, size) for size in sizes])
    return torch.from_numpy(xyz).float(), torch.tensor([0, *sizes]).cumsum(0)


def scene_sizes(scenes, largest=300):
    return st.lists(st.sampled_from([0, 1, 2, 16, 17, 257]) | st.integers(0, largest), min_size=scenes, max_size=scenes)


@st.composite
def clouds(draw, scenes=None):
    sizes = draw(scene_sizes(scenes or draw(st.integers(1, 3))))
    return cloud(draw(st.sampled_from(sorted(SHAPES))), sizes, draw(st.integers(0, 99)))


def square_distances(first, second):
    squares = (first.double().numpy()[:, None] - second.double().numpy()[None]) ** 2
    return squares[..., 0] + squares[..., 1] + squares[..., 2]


def farthest_by_definition(xyz, offsets, counts):
    picks = []
    for begin, end, count in zip(offsets[:-1].tolist(), offsets[1:].tolist(), counts, strict=True):
        gap = np.full(end - begin, np.inf)
        for _ in range(count):
            row = int(gap.argmax())
            gap = np.minimum(gap, square_distances(xyz[begin + row][None], xyz[begin:end])[0])
            gap[row] = -1
            picks.append(begin + row)
    return torch.tensor(picks, dtype=torch.int64)


def nearest_by_definition(queries, query_offsets, keys, key_offsets, k, radius=np.inf):
    rows, distances = np.full((len(queries), k), -1), np.full((len(queries), k), np.inf)
    for scene in range(len(key_offsets) - 1):
        (first, last), (begin, end) = query_offsets[scene : scene + 2].tolist(), key_offsets[scene : scene + 2].tolist()
        squares = square_distances(queries[first:last], keys[begin:end])
        order = np.argsort(squares, axis=1, kind="stable")[:, :k]
        squares = np.take_along_axis(squares, order, axis=1)
        rows[first:last, : order.shape[1]] = np.where(squares <= radius**2, begin + order, -1)
        distances[first:last, : order.shape[1]] = np.where(squares <= radius**2, np.sqrt(squares), np.inf)
    return torch.from_numpy(rows), torch.from_numpy(distances)
