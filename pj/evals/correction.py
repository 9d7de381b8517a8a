"""Correct a judge's figure with a few labels, by tuned prediction-powered inference (Angelopoulos et al., 2023).

    estimate = weight * (the judge's mean on unlabelled cases) + (the mean of label - weight * judge on labelled ones)

For any weight, its expectation is the mean that people would give, if the labelled cases are a random sample. The
weight makes its variance least: near 1 for a good judge, and 0 for a useless one, which leaves the labels alone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pj.evals.bootstrap import Bootstrap, Metric, count
from pj.evals.judgments import Judgment


class Prediction(NamedTuple):
    judgment: Judgment
    judged: float  # from 0 to 1, as is the label
    label: float | None


def corrected(predictions: Sequence[Prediction], bootstrap: Bootstrap) -> tuple[Metric, Metric]:
    """Return the estimate, and how many labels alone would be as precise. One prediction at least must have a label."""
    labelled = [(row, judged, label) for row, judged, label in predictions if label is not None]
    unlabelled = [(row, judged) for row, judged, label in predictions if label is None]
    rows, judged, labels = zip(*labelled, strict=True)
    elsewhere = bootstrap.means(*zip(*unlabelled, strict=True)) if unlabelled else bootstrap.means(rows, judged)
    difference = elsewhere - bootstrap.means(rows, judged)
    covariance, variance = np.cov(bootstrap.means(rows, labels), difference)[1]
    weight = float(np.clip(-covariance / variance, 0, 1)) if variance > 1e-12 else 0.0

    residuals = [(row, label - weight * judged) for row, judged, label in labelled]
    values = bootstrap.mean(residuals, span=(-weight, 1)).values + weight * elsewhere
    estimate = Metric(values.clip(0, 1), frozenset(prediction.judgment.case for prediction in predictions))
    alone = bootstrap.mean(zip(rows, labels, strict=True))
    gain = (np.ptp(alone.interval or 0) / np.ptp(estimate.interval or 0)) ** 2  # width goes as 1 / sqrt(labels)
    return estimate, count(round(np.clip(len(rows) * gain, len(rows), len(predictions))), rows)
