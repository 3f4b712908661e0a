"""Better or lucky: intervals from a bootstrap over scenes, for scores and for their paired differences."""

import warnings
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import stats

from stratformer.evaluation.scores import Evaluation

FEWEST_SCENES = 6  # With fewer, luck alone wins on every scene more often than one time in twenty.
_RESAMPLES = 999
_UPPER = 0.975
_ROUNDING = 1e-12


class Estimate(NamedTuple):
    """A value with its 95% interval. NaN is undefined."""

    value: float
    low: float
    high: float


class Resampled:
    """The scores of several runs on the same scenes, and on the same resamples of those scenes.

    A method takes a list of runs, by their positions. Several stand for one recipe with different seeds.
    """

    def __init__(self, runs: Sequence[Evaluation], names: Sequence[str]) -> None:
        scenes = sorted(name for name, counts in runs[0].scenes.items() if counts)
        self.num_scenes = len(scenes)

        @cache  # A few scenes have only a few different resamples.
        def scores(chosen: tuple[int, ...]) -> list[float]:
            values = [run.values(scenes[index] for index in chosen) for run in runs]
            return [float(own[name]) for own in values for name in names]

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # A resample may lack all that a score needs.
            draws = np.array([scores(tuple(range(len(scenes))))]).T
            if len(scenes) > 1:
                result = stats.bootstrap(
                    (np.arange(len(scenes)),),
                    lambda chosen: scores(tuple(sorted(chosen))),
                    n_resamples=_RESAMPLES,
                    vectorized=False,
                    method="percentile",
                    random_state=np.random.default_rng(0),
                )
                draws = np.hstack([draws, result.bootstrap_distribution])
        # Per score [runs, 1 + resamples]; the scenes as they are come first.
        self._draws = dict(zip(names, draws.reshape(len(runs), len(names), -1).swapaxes(0, 1), strict=True))

    def score(self, name: str, runs: list[int]) -> Estimate:
        return self._estimate(self._draws[name][runs].mean(axis=0))

    def spread(self, name: str, runs: list[int]) -> float:
        """The standard deviation over seeds."""
        return float(self._draws[name][runs, 0].std(ddof=1)) if len(runs) > 1 else np.nan

    def difference(self, name: str, runs: list[int], base: list[int]) -> Estimate:
        """`runs` minus `base`. If either has several seeds, their spread widens the interval."""
        ours, theirs = self._draws[name][runs], self._draws[name][base]
        differences = ours.mean(axis=0) - theirs.mean(axis=0)
        value, low, high = self._estimate(np.where(np.abs(differences) < _ROUNDING, 0, differences))
        if freedom := len(runs) + len(base) - 2:
            variance = (len(runs) * ours[:, 0].var() + len(base) * theirs[:, 0].var()) / freedom
            seeds = stats.t.ppf(_UPPER, freedom) * np.sqrt(variance * (1 / len(runs) + 1 / len(base)))
            low, high = value - np.hypot(value - low, seeds), value + np.hypot(high - value, seeds)
        return Estimate(value, float(low), float(high))

    def verdict(self, difference: Estimate, higher_is_better: bool = True) -> str:
        if np.isnan(difference.value):
            return "undefined"
        if not np.nan_to_num(difference).any():
            return "no difference"
        if self.num_scenes < FEWEST_SCENES:
            return "too few scenes to tell"
        if not difference.low * difference.high > 0:
            return "could be luck"
        return "better" if (difference.low > 0) == higher_is_better else "worse"

    def _estimate(self, draws: np.ndarray) -> Estimate:
        resampled, count = draws[1:][np.isfinite(draws[1:])], self.num_scenes
        if not len(resampled):
            return Estimate(float(draws[0]), np.nan, np.nan)
        # Plain percentiles are too narrow for few scenes. These are widened as Student's t widens a normal interval.
        tail = stats.norm.sf(np.sqrt(count / (count - 1)) * stats.t.ppf(_UPPER, count - 1))
        return Estimate(float(draws[0]), *np.quantile(resampled, [tail, 1 - tail]).tolist())
