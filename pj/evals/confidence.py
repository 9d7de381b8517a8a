"""What a judge's confidence is worth: does it single out the errors, and is it the chance of being right?"""

import numpy as np

from pj.evals.benchmark import Benchmark, prefixed
from pj.evals.bootstrap import Bootstrap, Metric, Metrics
from pj.evals.judgments import Judgment, Judgments
from pj.ranking import parse_ranking

BINS = 10  # of equal width, for calibration
DESCRIPTIONS = {  # by the ending that each adds to an accuracy's name
    "_top90": "The accuracy on the most confident 90%, and any others that are as confident.",
    "_top50": "The accuracy on the most confident 50%, and any others that are as confident.",
    "_auroc": "The chance that a right verdict is more confident than a wrong one.",
    "_ece": "Calibration error: how far the confidence is from the share of right winners. Lower is better.",
}

Credits = list[tuple[Judgment, float]]  # what each judgment adds to the accuracy
Curve = list[dict[str, float]]  # each point has a confidence, a share of the verdicts, and their accuracy


def measure(benchmark: Benchmark, judgments: Judgments, bootstrap: Bootstrap) -> tuple[Metrics, Curve, Curve]:
    """Return the metrics, the accuracy as the least confident tenths are left out, and the accuracy by bin.

    All are empty without --expected. An unparsed verdict counts as the least confident, and is in no bin.
    """
    name, credit_of = benchmark.credit_for_confidence
    credits = [(j, float(credit)) for j in judgments if (credit := credit_of(j)) is not None]
    stated = [(j, _winners_credit(j, credit)) for j, credit in credits if j.confidence is not None]
    if not stated:
        return {}, [], []
    confidences = [j.confidence or 0.0 for j, _ in credits]
    metrics = {"_auroc": bootstrap.auroc([j for j, _ in credits], confidences, [c == 1 for _, c in credits])}
    coverage = {}
    for percent in range(100, 0, -10):
        least = sorted(confidences)[len(credits) * (100 - percent) // 100]
        kept = [(j, credit) for j, credit in credits if (j.confidence or 0) >= least]
        accuracy = bootstrap.mean(kept)
        coverage[least] = {"confidence": least, "share": len(kept) / len(credits), "accuracy": accuracy.value}
        if f"_top{percent}" in DESCRIPTIONS:
            metrics[f"_top{percent}"] = accuracy
    metrics["_ece"], reliability = _calibration(stated, bootstrap)
    return prefixed(name, metrics), list(coverage.values()), reliability


def _winners_credit(judgment: Judgment, credit: float) -> float:
    """A confidence is in the winner. Among three responses or more, an accuracy also counts the other places."""
    scores = judgment.scores or ()
    places = parse_ranking(judgment.target or "", len(scores)) if len(scores) > 2 else None
    return [place == 0 for place in places] == [score == max(scores) for score in scores] if places else credit


def _calibration(stated: Credits, bootstrap: Bootstrap) -> tuple[Metric, Curve]:
    """Noise in a bin always adds to a draw's own error. So a draw is the figure, plus or minus its bins' noise."""
    rows = [j for j, _ in stated]
    confidences, credits = np.array([(j.confidence, credit) for j, credit in stated], float).T
    bin_of = np.minimum((confidences * BINS).astype(int), BINS - 1)
    bins = [bin_of == number for number in np.unique(bin_of)]
    curve = [{"confidence": confidences[b].mean(), "share": b.mean(), "accuracy": credits[b].mean()} for b in bins]
    gaps = np.array([bootstrap.means(rows, (confidences - credits) * is_in_bin) for is_in_bin in bins])
    noise = abs(gaps - gaps[:, :1]).sum(0)
    values = abs(gaps[:, 0]).sum() + np.array([-noise, noise])
    return bootstrap.metric(values.clip(0, 1), rows, (0, 1)), curve
