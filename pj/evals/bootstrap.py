"""The cluster bootstrap. A metric is a vector: its value on the data, then its value on each resample.

So a formula is written once, in numpy, and sums, means and differences of metrics get intervals for free.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pj.evals.judgments import Judgment

RESAMPLES = 1000
CHUNK = 4096  # rows whose weights are held as floats at once

Metric = NDArray[np.float64]  # [1 + RESAMPLES]; NaN where it is undefined
Metrics = dict[str, Metric]


class Bootstrap:
    """Resamples whole images. The same images always get the same draws, so comparisons of judges are paired."""

    def __init__(self, judgments: Iterable[Judgment]) -> None:
        self.index = {cluster: i for i, cluster in enumerate(sorted({judgment.cluster for judgment in judgments}))}
        count, rng = len(self.index), np.random.default_rng(0)
        times_drawn = np.ones((1 + RESAMPLES, count), np.uint8)
        for resample in times_drawn[1:]:
            resample[:] = np.bincount(rng.integers(count, size=count), minlength=count)
        self.weights = np.ascontiguousarray(times_drawn.T)  # [clusters, 1 + RESAMPLES]

    def mean(self, observations: Iterable[tuple[Judgment, float | None]]) -> Metric:
        """Each value's judgment gives its cluster. None values are skipped."""
        known = [(row, value) for row, value in observations if value is not None]
        return self._means([row for row, _ in known], [value for _, value in known])

    def pearson(self, rows: Sequence[Judgment], first: ArrayLike, second: ArrayLike) -> Metric:
        a, b = np.asarray(first, np.float64), np.asarray(second, np.float64)
        mean_a, mean_b, aa, bb, ab = self._means(rows, [a, b, a * a, b * b, a * b])
        variances = np.array([aa - mean_a**2, bb - mean_b**2])
        variances[variances < 1e-12] = 0  # constant up to rounding error
        return _ratio(ab - mean_a * mean_b, np.sqrt(variances.prod(0)))

    def spearman(self, rows: Sequence[Judgment], first: ArrayLike, second: ArrayLike) -> Metric:
        """Each resample is ranked afresh, and equal values share their mean rank."""
        clusters = np.array([self.index[row.cluster] for row in rows])
        levels = [np.unique(values, return_inverse=True)[1] for values in (first, second)]
        sums = np.zeros((3, 1 + RESAMPLES))
        for resample in range(1 + RESAMPLES):
            times = self.weights[clusters, resample].astype(np.float64)
            counts = [np.bincount(level, times) for level in levels]
            a, b = ((n.cumsum() - n / 2 - n.sum() / 2)[level] for n, level in zip(counts, levels, strict=True))
            sums[:, resample] = times @ (a * b), times @ (a * a), times @ (b * b)
        return _ratio(sums[0], np.sqrt(sums[1] * sums[2]))

    def auroc(self, rows: Sequence[Judgment], values: ArrayLike, is_positive: Sequence[bool]) -> Metric:
        """The chance that a positive row has a higher value than a negative one. Equal values count half."""
        clusters = np.array([self.index[row.cluster] for row in rows])
        levels = np.unique(values, return_inverse=True)[1]
        sums = np.zeros((2, 1 + RESAMPLES))
        for resample in range(1 + RESAMPLES):
            times = self.weights[clusters, resample].astype(np.float64)
            positives = np.bincount(levels, times * is_positive)
            negatives = np.bincount(levels, times) - positives
            sums[:, resample] = positives @ (negatives.cumsum() - negatives / 2), positives.sum() * negatives.sum()
        return _ratio(sums[0], sums[1])

    def _means(self, rows: Sequence[Judgment], values: ArrayLike) -> Metric:
        """[..., rows] -> [..., 1 + RESAMPLES]"""
        clusters, columns = [self.index[row.cluster] for row in rows], np.asarray(values, np.float64)
        total, count = np.zeros((*columns.shape[:-1], 1 + RESAMPLES)), np.zeros(1 + RESAMPLES)
        for start in range(0, len(rows), CHUNK):
            weights = self.weights[clusters[start : start + CHUNK]].astype(np.float64)
            total += columns[..., start : start + CHUNK] @ weights
            count += weights.sum(0)
        return _ratio(total, count)


def is_defined(metric: Metric) -> bool:
    return not np.isnan(metric[0])


def average(metrics: Iterable[Metric]) -> Metric:
    """The unweighted mean of the metrics that are defined."""
    stacked = np.array(list(metrics)).reshape(-1, 1 + RESAMPLES)
    return _ratio(np.nansum(stacked, 0), np.isfinite(stacked).sum(0))


def interval(metric: Metric) -> tuple[float, float]:
    """The 95% percentile interval."""
    low, high = np.nanpercentile(metric[1:], [2.5, 97.5])
    return float(low), float(high)


def _ratio(numerator: Metric, denominator: Metric) -> Metric:
    return numerator / np.where(denominator > 0, denominator, np.nan)
