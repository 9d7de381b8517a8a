"""A few sentences on what to worry about, with which the report opens. The thresholds are rules of thumb."""

from collections.abc import Callable, Iterator, Sequence

from pj.evals.judgments import round_robin
from pj.evals.results import BenchmarkResult

MOST = 8  # sentences

# By the ending of a metric's name: whether its value and the ends of its interval are a worry, and what that means.
RULES: dict[str, tuple[Callable[[float, float, float], bool], str]] = {
    "/unparsed": (lambda value, low, high: value > 0.02, "Some verdicts break the format"),
    "/kappa": (lambda value, low, high: value < 0.4, "Agreement with the labels is poor"),
    "/order_consistency": (lambda value, low, high: value < 0.85, "Verdicts change with the order of the responses"),
    "/mode_b_in_both": (lambda value, low, high: value > 0.05, "The text wins over what the judge sees"),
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
    """Each benchmark's first worries come before any benchmark's later ones."""
    return list(round_robin(map(_of_benchmark, results)))[:MOST]


def _of_benchmark(result: BenchmarkResult) -> Iterator[str]:
    if lost := sum(len(judge.lost) for judge in result.by_judge.values()):
        yield f"{lost} calls of {result.bench} have no reply, so its figures are for the other cases."
    yield from _of_win_rates(result)
    for ending, (is_worrying, meaning) in RULES.items():
        for name in (name for name in result.headlines if name.endswith(ending) and name.count("/") == 1):
            metrics = {judge: found.metrics[name] for judge, found in result.by_judge.items() if name in found.metrics}
            bad = {judge: m.value for judge, m in metrics.items() if m.interval and is_worrying(m.value, *m.interval)}
            if bad:
                yield f"{meaning}: {name} is {', '.join(f'{value:.2f} for {judge}' for judge, value in bad.items())}."
    worth = result.panel.metrics.get("effective_judges") if result.panel else None
    if worth and worth.value < 0.75 * len(result.by_judge):
        yield f"On {result.bench}, the judges share their errors, and are worth {worth.value:.1f} independent ones."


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
        yield f"The labels contradict the win rates of {', '.join(dict.fromkeys(misled))}. Use the corrected ones."
    if len(undecided) == len(result.by_judge):
        yield "These cases don't tell the two systems apart: the win rate's interval holds 0.5."
