"""95% confidence intervals: the bootstrap over clips, and Wilson's interval for a proportion."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from earmark.utils.result_tables import Score

RESAMPLE_COUNT = 1000
Z_SCORE = 1.96  # of a two-sided 95% interval
INTERVAL_NOTE = f"Brackets show 95% intervals from {RESAMPLE_COUNT:,} resamples of the clips."
SEEDS_NOTE = "With several seeds, a score is their mean, and its interval also includes the variance between them."

Statistic = Callable[[NDArray[np.int64]], Sequence[float]]


def compute_wilson_interval(success_count: float, trial_count: int) -> tuple[float, float]:
    """Return Wilson's 95% interval for a proportion. Its width is positive even when every trial succeeds."""
    variance = success_count * (trial_count - success_count) / trial_count
    center = (success_count + Z_SCORE**2 / 2) / (trial_count + Z_SCORE**2)
    half_width = Z_SCORE * math.sqrt(variance + Z_SCORE**2 / 4) / (trial_count + Z_SCORE**2)
    return max(0, center - half_width), min(1, center + half_width)


@dataclass(frozen=True)
class BootstrapEstimate:
    """Scores, and their values in each resample. Systems that are scored on the same clips share their resamples."""

    values: NDArray[np.float64]  # [scores]
    draws: NDArray[np.float64]  # [resamples, scores]

    @classmethod
    def from_statistic(cls, statistic: Statistic, clip_count: int) -> BootstrapEstimate:
        """Return the estimate of `statistic`, which takes the number of times that each clip is in a resample."""
        generator = np.random.default_rng(0)
        resamples = (generator.integers(clip_count, size=clip_count) for _ in range(RESAMPLE_COUNT))
        values = statistic(np.ones(clip_count, np.int64))
        draws = [statistic(np.bincount(indexes, minlength=clip_count)) for indexes in resamples]
        return cls(np.array(values), np.array(draws))

    @classmethod
    def average_seeds(cls, estimates: Sequence[BootstrapEstimate]) -> BootstrapEstimate:
        """Return the mean of one estimate for each seed, with the sampling error of that mean added to each draw.

        The error follows Student's t, and is seeded by the values so that it is independent between systems.
        """
        values = np.array([estimate.values for estimate in estimates])
        draws = np.mean([estimate.draws for estimate in estimates], axis=0)
        if (seed_count := len(estimates)) > 1:
            errors = np.random.default_rng(zlib.crc32(values.tobytes())).standard_t(seed_count - 1, (len(draws), 1))
            draws = draws + errors * values.std(0, ddof=1) / math.sqrt(seed_count)
        return cls(values.mean(0), draws)

    def __sub__(self, other: BootstrapEstimate) -> BootstrapEstimate:
        return BootstrapEstimate(self.values - other.values, self.draws - other.draws)

    def summarize(self, digits: int = 3, signed: bool = False) -> list[Score]:
        """Return each score with its 95% percentile interval."""
        # Repeated clips tie, which lowers the official AUPRC of rare categories, so the draws are re-centred.
        bounds = np.percentile(self.draws, [2.5, 97.5], axis=0) + self.values - np.median(self.draws, axis=0)
        pairs = zip(self.values, bounds.T, strict=True)
        return [Score(value, (low, high), signed, digits) for value, (low, high) in pairs]

    def summarize_bounded(self, max_score: float | None, clip_count: int, digits: int) -> list[Score]:
        """Return the scores with their intervals clipped to [0, `max_score`], if there is a maximum.

        Every resample of perfect predictions is perfect, so their lower bound is taken from Wilson's interval.
        """
        if not max_score:
            return self.summarize(digits)
        scores = []
        for score in self.summarize(digits):
            assert score.interval
            low, high = (min(max(bound, 0), max_score) for bound in score.interval)
            if math.isclose(low, max_score):
                low = min(score.value, max_score * compute_wilson_interval(clip_count, clip_count)[0])
            scores.append(replace(score, interval=(low, high)))
        return scores

    def summarize_differences(self, max_score: float | None, digits: int) -> list[Score]:
        """Return signed scores, for the difference of two estimates that range from 0 to `max_score`."""
        limit, scores = max_score or math.inf, []
        for score in self.summarize(digits, signed=True):
            assert score.interval
            scores.append(replace(score, interval=(max(score.interval[0], -limit), min(score.interval[1], limit))))
        return scores
