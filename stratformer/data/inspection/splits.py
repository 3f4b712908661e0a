"""Which files are for training, validation and testing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import numpy as np

_FOLDERS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
_VAL_SHARE = 0.2
_MAX_VAL_FILES = 50
_TRIALS = 200


def split_of(name: str) -> str | None:
    """The split that a file's top folder names."""
    folder, slash, _ = name.partition("/")
    return _FOLDERS.get(folder.lower()) if slash else None


def choose_validation(counts: Mapping[str, Counter[int]]) -> list[str]:
    """A fifth of at least two files, given their label counts: of many draws, the one that holds a fifth of each code.

    A draw that takes all points of a code out of training comes last.
    """
    names, codes = sorted(counts), sorted(set().union(*counts.values()))
    table = np.array([[counts[name][code] for code in codes] for name in names])
    size = min(max(round(_VAL_SHARE * len(names)), 1), _MAX_VAL_FILES)
    rng = np.random.default_rng(0)

    def fault(rows: np.ndarray) -> tuple[int, float]:
        shares = table[rows].sum(axis=0) / table.sum(axis=0)
        return int((shares == 1).sum()), float(abs(shares - size / len(names)).sum() + (shares == 0).sum())

    best = min((rng.choice(len(names), size, replace=False) for _ in range(_TRIALS)), key=fault)
    return [names[row] for row in sorted(best)]
