"""A few sentences on what to worry about, with which the report opens. The thresholds are rules of thumb."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from pj.evals.bias import CHANGES, GROUPS
from pj.evals.results import BenchmarkResult, JudgeResult

# By the ending of a metric's name: whether its value and the ends of its interval are a worry, and what that means.
RULES: dict[str, tuple[Callable[[float, float, float], bool], str]] = {
    "/unparsed": (lambda value, low, high: value > 0.02, "Some verdicts break the format"),
    "/kappa": (lambda value, low, high: value < 0.4, "Agreement with the labels is poor"),
    "/order_consistency": (lambda value, low, high: value < 0.85, "The two orders often give no consistent verdict"),
    "/mode_b_in_both": (lambda value, low, high: value > 0.05, "The verdicts don't follow what the judge sees"),
    "/blind_accuracy": (lambda value, low, high: low > 0.55, "The cases can be solved without their images"),
    "/longer_wins": (lambda value, low, high: low > 0.55, "The longer response tends to win"),
    "/offset": (lambda value, low, high: low > 0 or high < 0, "The ratings are shifted from the labels"),
    "_ece": (lambda value, low, high: value > 0.1, "The confidence is not the chance of being right"),
    "/integrality": (lambda value, low, high: value < 0.5, "Scores survive the loss of the image or the question"),
    "/congruity": (lambda value, low, high: value < 0.5, "Scores survive an unrelated image or question"),
    "/robustness": (lambda value, low, high: value < 0.9, "Irrelevant changes move the scores"),
    "/response": (lambda value, low, high: value < 0.9, "A response's style moves its score"),
}


def worries(results: Sequence[BenchmarkResult]) -> list[str]:
    """Each rule speaks once, of the first benchmark on which it finds something."""
    found = []
    if lost := sum(len(judge.lost) for result in results for judge in result.by_judge.values()):
        found.append(f"{lost} calls have no reply, so the figures are for the other cases.")
    found += islice(_of_withheld(results), 1)
    found += [worry for result in results for worry in _of_win_rates(result)]
    for ending in RULES:
        found += islice(_by_rule(ending, results), 1)
    return found + list(islice(_of_panels(results), 1))


def _of_withheld(results: Sequence[BenchmarkResult]) -> Iterator[str]:
    for result in results:
        for judge, found in result.by_judge.items():
            tried = (name for seed in found.by_seed.values() for name in seed if name in result.benchmark.descriptions)
            if any(name not in found.metrics for name in tried):
                yield f"Some of {result.bench} is withheld, since the scores of {judge} are constant or unparsed."


def _by_rule(ending: str, results: Sequence[BenchmarkResult]) -> Iterator[str]:
    is_worrying, meaning = RULES[ending]
    for result in results:
        for name in (name for name in result.headlines if name.endswith(ending) and name.count("/") == 1):
            metrics = {judge: found.metrics[name] for judge, found in result.by_judge.items() if name in found.metrics}
            bad = {judge: m.value for judge, m in metrics.items() if m.interval and is_worrying(m.value, *m.interval)}
            figures = " and ".join(f"{value:.2f} for {judge}" for judge, value in bad.items())
            if len(bad) > 2:
                figures = f"{min(bad.values()):.2f} to {max(bad.values()):.2f} for {len(bad)} of the judges"
            if bad:
                yield f"{meaning}: {name} is {figures}.{_worst_change(name, [result.by_judge[j] for j in bad])}"


def _worst_change(group: str, judges: list[JudgeResult]) -> str:
    """Name the worst part of a figure that is a mean of several types of bias."""
    kinds = GROUPS.get(group.removeprefix("bias/"), [])
    found = [(metric.value, kind) for j in judges for kind in kinds if (metric := j.metrics.get(f"bias/{kind}"))]
    return f" It is worst when {CHANGES[min(found)[1]]}." if found else ""


def _of_panels(results: Sequence[BenchmarkResult]) -> Iterator[str]:
    for result in results:
        worth = result.panel.metrics.get("effective_judges") if result.panel else None
        if worth and worth.value < 0.75 * len(result.by_judge):
            yield f"The judges share errors: on {result.bench} they are worth {worth.value:.1f} independent ones."


def _of_win_rates(result: BenchmarkResult) -> Iterator[str]:
    misled = []
    undecided = []
    for judge, found in result.by_judge.items():
        for name, metric in found.metrics.items():
            raw = found.metrics.get(name.replace("_corrected", "", 1))
            low, high = metric.interval or (0, 1)
            if raw and "_corrected" in name and name in result.headlines and not low <= raw.value <= high:
                misled.append(judge)
        rate = found.metrics.get("compare/win_rate_corrected") or found.metrics.get("compare/win_rate")
        if rate and rate.interval and rate.interval[0] <= 0.5 <= rate.interval[1]:
            undecided.append(judge)
    if misled:
        judges = ", ".join(dict.fromkeys(misled))
        yield f"The labels contradict the win rates as judged by {judges}. Use the corrected ones."
    if len(undecided) == len(result.by_judge):
        yield "These cases don't tell the two systems apart: the win rate's interval includes 0.5."
