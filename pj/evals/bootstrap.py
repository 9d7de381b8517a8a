"""Intervals, from a Bayesian bootstrap over images. A formula is written once, in numpy, for the data and all draws.

Each draw gives every image a random weight. A plain bootstrap is too sure of itself near 0 and 1, and knows nothing of
the cases without a verdict. So a draw also has one further, unseen image, and is made twice: that image and the missing
cases take the lowest possible value, and then the highest. For a share of independent cases with none missing, this
gives the mid-p binomial interval.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pj.agreement import spearman
from pj.evals.judgments import Judgment, grouped

DRAWS = 1000
CHUNK = 4096  # images whose weights are held in double precision at once
MISSING = math.nan  # the value of a case that should have had one. None is for a case to which a metric doesn't apply
MAX_MISSING = 0.5  # of a metric's cases. With more, it is withheld

Values = NDArray[np.float64]  # [1 + DRAWS]: on the data, and then in each draw. NaN where it is undefined
Rows = Sequence[Judgment]
Span = tuple[float, float]


@dataclass(frozen=True)
class Metric:
    values: Values  # [2, 1 + DRAWS]: with the unknown cases at their lowest, and at their highest
    cases: frozenset[Hashable]

    @property
    def value(self) -> float:
        """The plain figure on the data. The random weights and the unknown cases move only the interval."""
        return float(self.values[0, 0])

    @property
    def is_defined(self) -> bool:
        return not math.isnan(self.value)

    @property
    def interval(self) -> Span | None:
        """The 95% interval. A count has none."""
        if np.isnan(self.values[:, 1:]).all():
            return None
        low, high = np.nanpercentile(self.values[:, 1:], [2.5, 97.5])
        return min(float(low), self.value), max(float(high), self.value)

    def allows(self, value: float) -> bool:
        """Whether the interval includes this value."""
        low, high = self.interval or (self.value, self.value)
        return low <= value <= high

    def map(self, formula: Callable[[Values], Values]) -> "Metric":
        return Metric(formula(self.values), self.cases)

    def __sub__(self, other: "Metric") -> "Metric":
        """A difference is lowest where the other is highest."""
        return Metric(self.values - other.values[::-1], self.cases | other.cases)

    def complement(self) -> "Metric":
        return Metric(1 - self.values[::-1], self.cases)


Metrics = dict[str, Metric]


def count(number: float, rows: Rows) -> Metric:
    return Metric(np.array([[number, *[math.nan] * DRAWS]] * 2), frozenset(row.case for row in rows))


def average(metrics: Iterable[Metric]) -> Metric:
    """Take the unweighted mean of those that are defined. If one is withheld, so is the mean."""
    metrics = list(metrics)
    stacked = np.array([metric.values for metric in metrics]).reshape(-1, 2, 1 + DRAWS)
    values = ratio(np.nansum(stacked, 0), np.isfinite(stacked).sum(0))
    if any(metric.interval and not metric.is_defined for metric in metrics):
        values[:, 0] = math.nan
    return Metric(values, frozenset().union(*(metric.cases for metric in metrics)))


def ratio(numerator: Values, denominator: Values) -> Values:
    return numerator / np.where(denominator > 1e-12, denominator, np.nan)


class Bootstrap:
    """The same images always get the same draws, so comparisons of judges are paired."""

    def __init__(self, judgments: Rows, without_reply: Rows = ()) -> None:
        clusters = sorted({judgment.cluster for judgment in [*judgments, *without_reply]})
        self.index = {cluster: i for i, cluster in enumerate(clusters)}
        rng = np.random.default_rng(0)
        self.unseen_weight = np.r_[0, rng.exponential(size=DRAWS)]
        self.weights = rng.standard_exponential((len(clusters), 1 + DRAWS), np.float32)
        self.weights[:, 0] = 1
        self.judgments = judgments
        self.without_reply = without_reply

    def mean(self, observations: Iterable[tuple[Judgment, float | None]], span: Span = (0, 1)) -> Metric:
        """Each value's judgment gives its image. `span` bounds the unknown values, and widens to hold the known."""
        pairs = [(row, float(value)) for row, value in observations if value is not None]
        rows, values, missing = _known([row for row, _ in pairs], [value for _, value in pairs])
        span = min([span[0], *values]), max([span[1], *values])
        return self.metric(self.means(rows, values), rows, span, missing)

    def each_mean(self, observations: Iterable[tuple[Judgment, Mapping[str, float | None]]]) -> Metrics:
        """Each judgment comes with its values by name. Give the mean for each name that applies to any of them."""
        named = [(name, row, v) for row, values in observations for name, v in values.items() if v is not None]
        by_name = grouped(named, lambda entry: entry[0])
        return {name: self.mean((row, value) for _, row, value in entries) for name, entries in by_name.items()}

    def pearson(self, rows: Rows, scores: Sequence[float], labels: Sequence[float], agreeing: bool = False) -> Metric:
        """With `agreeing`, a shift or another spread also lowers it. That is Cohen's kappa with quadratic weights."""
        known, a, missing = _known(rows, scores)
        b = np.array(labels, float)[~np.isnan(scores)]
        mean_a, mean_b, aa, bb, ab = (self.means(known, values) for values in (a, b, a * a, b * b, a * b))
        variances = np.array([aa - mean_a**2, bb - mean_b**2])
        variances[variances < 1e-10] = 0  # constant, but for rounding
        spread = (variances.sum(0) + (mean_a - mean_b) ** 2) / 2 if agreeing else np.sqrt(variances.prod(0))
        return self.metric(ratio(ab - mean_a * mean_b, spread), known, (-1, 1), missing, leverage=3)

    def spearman(self, rows: Rows, scores: Sequence[float], labels: Sequence[float]) -> Metric:
        """Each draw is ranked afresh."""
        known, values, missing = _known(rows, scores)
        clusters = self._clusters(known)
        draws = (self.weights[clusters, draw].astype(float) for draw in range(1 + DRAWS))
        correlations = spearman(values, np.array(labels)[~np.isnan(scores)], draws)
        return self.metric(correlations, known, (-1, 1), missing, leverage=3)

    def kappa(self, rows: Rows, first: Sequence[Hashable], second: Sequence[Hashable]) -> Metric:
        """Cohen's: how far the agreement is from what chance would give, towards full agreement."""
        shares = (
            [self.means(rows, [value == kind for value in side]) for side in (first, second)]
            for kind in dict.fromkeys(first)
        )
        chance = sum((one * other for one, other in shares), np.zeros(1 + DRAWS))
        agreement = self.means(rows, [one == other for one, other in zip(first, second, strict=True)])
        return self.metric(np.nan_to_num(ratio(agreement - chance, 1 - chance), nan=1), rows, (-1, 1))

    def auroc(self, rows: Rows, values: ArrayLike, is_positive: Sequence[bool]) -> Metric:
        """The chance that a positive row has a higher value than a negative one. Equal values count half."""
        clusters = self._clusters(rows)
        levels = np.unique(values, return_inverse=True)[1]
        sums = np.zeros((2, 1 + DRAWS))
        for draw in range(1 + DRAWS):
            weights = self.weights[clusters, draw].astype(float)
            positives = np.bincount(levels, weights * is_positive)
            negatives = np.bincount(levels, weights * np.logical_not(is_positive))
            sums[:, draw] = positives @ (negatives.cumsum() - negatives / 2), positives.sum() * negatives.sum()
        rarer = min(list(compress(rows, is_positive)), list(compress(rows, np.logical_not(is_positive))), key=len)
        return Metric(self.metric(ratio(sums[0], sums[1]), rarer, (0, 1)).values, frozenset(row.case for row in rows))

    def means(self, rows: Rows, values: ArrayLike) -> Values:
        """The plain weighted means, for a formula whose result then goes to `metric`."""
        return ratio(self._totals(rows, values), self._totals(rows, np.ones(len(rows))))

    def metric(self, values: Values, rows: Rows, span: Span, missing: Rows = (), leverage: int = 1) -> Metric:
        """Move each draw towards each end of the span, by the share of its weight that is unseen or has no verdict.

        If a share s of the cases is known, the rest can undo all but s³ of a rank correlation: a `leverage` of 3.
        """
        known = self._totals(rows, np.ones(len(rows)))
        sizes = np.array([*Counter(row.cluster for row in rows).values()] or [1])
        unseen = self.unseen_weight * (sizes @ sizes) / sizes.sum()  # an image with as many rows as is usual
        parsed = ratio(known, known + self._totals(missing, np.ones(len(missing))))
        kept = ratio(known, known + unseen) * (parsed * self._answered({row.group for row in rows})) ** leverage
        ends = np.array(span)[:, None]
        widened = np.where(parsed == 0, ends, kept * values + (1 - kept) * ends)
        widened[:, 0] = values[..., 0] if parsed[0] >= 1 - MAX_MISSING else math.nan
        return Metric(widened, frozenset(row.case for row in rows))

    def _answered(self, groups: set[str]) -> Values:
        """Find the share of these groups' cases that have all their replies."""
        unanswered = {(row.seed, row.case): row for row in self.without_reply if row.group in groups}
        if not unanswered:
            return np.ones(1 + DRAWS)
        cases = {(row.seed, row.case): row for row in self.judgments if row.group in groups} | unanswered
        return self.means(list(cases.values()), [key not in unanswered for key in cases])

    def _totals(self, rows: Rows, values: ArrayLike) -> Values:
        clusters, members = np.unique(self._clusters(rows), return_inverse=True)
        sums = np.bincount(members, np.array(values, float))
        totals = np.zeros(1 + DRAWS)
        for start in range(0, len(clusters), CHUNK):
            totals += sums[start : start + CHUNK] @ self.weights[clusters[start : start + CHUNK]]
        return totals

    def _clusters(self, rows: Rows) -> NDArray[np.int64]:
        return np.array([self.index[row.cluster] for row in rows], np.int64)


def _known(rows: Rows, values: Sequence[float]) -> tuple[Rows, Values, Rows]:
    """Return the rows that have a value, their values, and the rows whose value is MISSING."""
    is_missing = np.isnan(values)
    return list(compress(rows, ~is_missing)), np.array(values, float)[~is_missing], list(compress(rows, is_missing))
