"""With --expected: how accuracy rises as the least confident verdicts are left out."""

from collections.abc import Sequence
from typing import NamedTuple

from pj.evals.benchmark import Benchmark
from pj.evals.bootstrap import Bootstrap, Metrics
from pj.evals.judgments import Judgment

HEADLINE_PERCENTS = (90, 50)  # of the verdicts that are kept


class Kept(NamedTuple):
    """The verdicts that have at least this confidence."""

    confidence: float
    share: float
    accuracy: float


def describe_confidence(benchmark: Benchmark) -> dict[str, str]:
    if not benchmark.correct:
        return {}
    name = benchmark.correct[0]
    kept = {f"{name}_top{percent}": f"{name} on the most confident {percent}%." for percent in HEADLINE_PERCENTS}
    return kept | {f"{name}_auroc": "The chance that a right verdict is more confident than a wrong one."}


def by_confidence(
    benchmark: Benchmark, judgments: Sequence[Judgment], bootstrap: Bootstrap
) -> tuple[list[Kept], Metrics]:
    """Give the curve at every tenth, and its metrics. An unparsed verdict has a confidence of 0."""
    name, correct = benchmark.correct or ("", lambda judgment: None)
    counted = [(j, float(credit)) for j in judgments if (credit := correct(j)) is not None]
    if all(judgment.confidence is None for judgment, _ in counted):
        return [], {}
    confidences = [judgment.confidence or 0.0 for judgment, _ in counted]
    ascending = sorted(confidences)
    curve = []
    metrics = {}
    for percent in range(100, 0, -10):
        least = ascending[len(ascending) * (100 - percent) // 100]
        kept = [pair for pair, confidence in zip(counted, confidences, strict=True) if confidence >= least]
        accuracy = bootstrap.mean(kept)
        curve.append(Kept(least, len(kept) / len(counted), float(accuracy[0])))
        if percent in HEADLINE_PERCENTS:
            metrics[f"{name}_top{percent}"] = accuracy
    rows = [judgment for judgment, _ in counted]
    metrics[f"{name}_auroc"] = bootstrap.auroc(rows, confidences, [credit == 1 for _, credit in counted])
    return list(dict.fromkeys(curve)), metrics
