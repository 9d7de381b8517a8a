"""What a judge's confidence is worth: does it single out the errors, and is it the chance of being right?"""

from typing import NamedTuple

import numpy as np

from pj.evals.benchmark import Benchmark
from pj.evals.bootstrap import Bootstrap, Metric, Metrics
from pj.evals.judgments import Judgment, Judgments, grouped
from pj.ranking import parse_ranking

BINS = 10  # of equal width, for calibration
DESCRIPTIONS = {  # by the ending that each adds to an accuracy's name
    "_top90": "The accuracy on the most confident 90%, and any others that are as confident.",
    "_top50": "The accuracy on the most confident 50%, and any others that are as confident.",
    "_auroc": "The chance that a right verdict is more confident than a wrong one.",
    "_ece": "Calibration error: how far the confidence is from the share of right winners. Lower is better.",
}

Credits = list[tuple[Judgment, float]]  # what each judgment adds to the accuracy


class Point(NamedTuple):
    """Some of the verdicts: those with at least this confidence, or a bin of those with about this much."""

    confidence: float
    share: float
    accuracy: float


class Confidence(NamedTuple):
    metrics: Metrics
    coverage: list[Point]  # as the least confident verdicts are left out, a tenth at a time
    reliability: list[Point]  # by bin


def measure_confidence(benchmark: Benchmark, judgments: Judgments, bootstrap: Bootstrap) -> Confidence:
    """All is empty without --expected. An unparsed verdict counts as the least confident, and is in no bin."""
    name, correct = benchmark.correct or ("", lambda judgment: None)
    credits = [(j, float(credit)) for j in judgments if (credit := correct(j)) is not None]
    stated = [(j, _winners_credit(j, credit)) for j, credit in credits if j.confidence is not None]
    if not stated:
        return Confidence({}, [], [])
    confidences = [j.confidence or 0.0 for j, _ in credits]
    metrics = {f"{name}_auroc": bootstrap.auroc([j for j, _ in credits], confidences, [c == 1 for _, c in credits])}
    coverage = []
    for percent in range(100, 0, -10):
        least = sorted(confidences)[len(credits) * (100 - percent) // 100]
        kept = [(j, credit) for j, credit in credits if (j.confidence or 0) >= least]
        accuracy = bootstrap.mean(kept)
        coverage.append(Point(least, len(kept) / len(credits), accuracy.value))
        if f"_top{percent}" in DESCRIPTIONS:
            metrics[f"{name}_top{percent}"] = accuracy

    bins = grouped(stated, lambda entry: min(int((entry[0].confidence or 0) * BINS), BINS - 1))
    reliability = []
    for _, members in sorted(bins.items()):
        confidence, share_right = np.mean([(j.confidence or 0, credit) for j, credit in members], 0).tolist()
        reliability.append(Point(confidence, len(members) / len(stated), share_right))
    metrics[f"{name}_ece"] = _calibration_error(list(bins.values()), bootstrap)
    return Confidence(metrics, list(dict.fromkeys(coverage)), reliability)


def _winners_credit(judgment: Judgment, credit: float) -> float:
    """A confidence is in the winner. Among three responses or more, an accuracy also counts the other places."""
    scores = judgment.scores or ()
    places = parse_ranking(judgment.target or "", len(scores)) if len(scores) > 2 else None
    return [place == 0 for place in places] == [score == max(scores) for score in scores] if places else credit


def _calibration_error(bins: list[Credits], bootstrap: Bootstrap) -> Metric:
    """Noise in a bin always adds to a draw's own error. So a draw is the figure, plus or minus its bins' noise."""
    rows = [j for members in bins for j, _ in members]
    excess = np.array([(j.confidence or 0) - credit for members in bins for j, credit in members])
    bin_of = np.repeat(range(len(bins)), list(map(len, bins)))
    gaps = np.array([bootstrap.means(rows, excess * (bin_of == number)) for number in range(len(bins))])
    noise = abs(gaps - gaps[:, :1]).sum(0)
    values = abs(gaps[:, 0]).sum() + np.array([-noise, noise])
    return bootstrap.metric(values.clip(0, 1), rows, (0, 1))
