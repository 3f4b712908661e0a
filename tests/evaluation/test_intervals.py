import numpy as np
import pytest

from stratformer.evaluation.intervals import Resampled


class Counted:
    """Stands for an evaluation: per scene, how many of how many objects were found."""

    def __init__(self, found, objects):
        self.scenes = dict(enumerate(zip(found.tolist(), objects.tolist(), strict=True)))

    def values(self, names):
        found, objects = map(sum, zip(*map(self.scenes.get, names), strict=True))
        return {"recall": found / objects}


def simulate(rng, scenes, gains):
    """Scenes differ in size and difficulty, and each run's luck differs by scene. A run's true score is 0.7 + gain."""
    objects, ease = rng.integers(2, 30, scenes), rng.uniform(0.6, 0.8, scenes)
    chances = [ease + gain + rng.uniform(-0.05, 0.05, scenes) for gain in gains]
    return Resampled([Counted(rng.binomial(objects, chance), objects) for chance in chances], ["recall"])


def test_the_interval_of_a_difference_covers_the_truth():
    rng = np.random.default_rng(0)
    differences = [simulate(rng, 20, [0, 0.05]).difference("recall", [1], [0]) for _ in range(200)]
    assert 0.90 <= np.mean([low <= 0.05 <= high for _, low, high in differences]) <= 0.99


@pytest.mark.parametrize(
    ("scenes", "gain", "verdict"),
    [
        (60, 0.15, "better"),
        (20, -0.4, "worse"),
        (8, np.tile([-0.2, 0.2], 4), "could be luck"),
        (5, -0.5, "too few"),
        (1, -0.5, "too few"),
    ],
)
def test_verdicts(scenes, gain, verdict):
    resampled = simulate(np.random.default_rng(1), scenes, [0, gain])
    assert resampled.verdict(resampled.difference("recall", [1], [0])).startswith(verdict)
    assert resampled.verdict(resampled.difference("recall", [0], [0])) == "no difference"


def test_a_gain_within_the_spread_of_seeds_could_be_luck():
    resampled = simulate(np.random.default_rng(0), 200, [-0.1, 0.05, -0.05, 0.1])
    assert resampled.verdict(resampled.difference("recall", [2], [0])) == "better"
    assert resampled.verdict(resampled.difference("recall", [2], [0]), higher_is_better=False) == "worse"
    assert resampled.verdict(resampled.difference("recall", [2, 3], [0, 1])) == "could be luck"
