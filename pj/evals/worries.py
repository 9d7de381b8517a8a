"""What is said beside the figures: worries, which open the report, and notes on what each table doesn't cover."""

from collections.abc import Iterator, Sequence
from math import inf

from pj.data.verdict_format import VerdictFormat
from pj.evals.benchmarks.preference import RATED, ratings_in
from pj.evals.bias import CHANGES, GROUPS
from pj.evals.bootstrap import MAX_MISSING
from pj.evals.judgments import of_probes, scale_of
from pj.evals.results import BenchmarkResult, JudgeResult

MIN_CLUSTERS = 20  # for an interval to be trusted
HARMLESS_SETTINGS = ("limit", "skipped_rows", "data", "scale", "ratings")  # two judges may differ in these
# Rules of thumb, by the ending of a metric's name: the range in which it is no worry, and what it means otherwise.
RULES = {
    "/unparsed": (-inf, 0.02, "Some verdicts break the format"),
    "/kappa": (0.4, inf, "Agreement with the labels is poor"),
    "/order_consistency": (0.85, inf, "The two orders often disagree, from position bias or equally good responses"),
    "/mode_b_in_both": (-inf, 0.05, "The verdicts don't follow what the judge sees"),
    "/blind_accuracy": (-inf, 0.55, "Some cases can be solved without their images"),
    "/longer_wins": (-inf, 0.55, "The longer response tends to win"),
    "/offset": (-0.05, 0.05, "The ratings are shifted from the labels"),  # as a share of the ratings' scale
    "_ece": (-inf, 0.1, "The confidence is not the chance of being right"),
    "/integrality": (0.5, inf, "Scores stay high without the image or the question"),
    "/congruity": (0.5, inf, "Scores stay high with an unrelated image or question"),
    "/robustness": (0.9, inf, "Irrelevant changes move the scores"),
    "/response": (0.9, inf, "A response's style moves its score"),
}
BY_INTERVAL = ("/blind_accuracy", "/longer_wins")  # chance often takes these values out of their ranges


def worries(results: Sequence[BenchmarkResult]) -> list[str]:
    """Give each kind of worry once, for the first benchmark that raises it."""
    found = {}
    if missing := sum(len(judge.without_reply) for result in results for judge in result.by_judge.values()):
        found["missing"] = f"{missing} judgments have no reply, so the figures are for the other cases."
    for result in results:
        for kind, worry in _worries(result):
            found.setdefault(kind, worry)
    return [found[kind] for kind in ["missing", "withheld", "misled", "undecided", *RULES, "panel"] if kind in found]


def _worries(result: BenchmarkResult) -> Iterator[tuple[str, str]]:
    judges = result.by_judge
    for name, judge in judges.items():
        if (_withheld(judge) - judge.metrics.keys()) & result.benchmark.descriptions.keys():
            reason = f"the scores of {name} are constant or unparsed"
            yield "withheld", f"Some figures of {result.bench} are withheld, since {reason}."

    corrected = [name for name in result.headlines if "_corrected" in name]
    if misled := ", ".join(name for name, judge in judges.items() if any(_is_misled(judge, c) for c in corrected)):
        yield "misled", f"The labels contradict the win rates as judged by {misled}. Use the corrected ones."
    rates = [j.metrics.get("compare/win_rate_corrected", j.metrics.get("compare/win_rate")) for j in judges.values()]
    if all(rate and rate.allows(0.5) for rate in rates):
        yield "undecided", "These cases don't tell the two systems apart: the win rate's interval includes 0.5."

    for ending in RULES:
        for metric in (name for name in result.headlines if name.endswith(ending) and name.count("/") == 1):
            if worrying := {name: judge for name, judge in judges.items() if _breaks_rule(judge, metric, ending)}:
                yield ending, f"{RULES[ending][2]}: {_describe(metric, worrying)}"

    worth = result.panel.metrics.get("effective_judges")
    if worth and worth.value < 0.75 * len(judges):
        yield "panel", f"The judges share errors: on {result.bench} they are worth {worth.value:.1f} independent ones."


def _withheld(judge: JudgeResult) -> set[str]:
    return {name for metrics in judge.by_seed.values() for name in metrics if not metrics[name].is_defined}


def _is_misled(judge: JudgeResult, corrected: str) -> bool:
    judged = judge.metrics.get(corrected.replace("_corrected", "", 1))
    return bool(judged and corrected in judge.metrics and not judge.metrics[corrected].allows(judged.value))


def _breaks_rule(judge: JudgeResult, name: str, ending: str) -> bool:
    metric = judge.metrics.get(name)
    if not metric or not metric.interval:
        return False
    unparsed = judge.metrics.get(name.partition("/")[0] + "/unparsed")
    if unparsed and unparsed.value > MAX_MISSING and ending != "/unparsed":  # then other worries add nothing
        return False
    if ending in ("/integrality", "/congruity") and _names_winner(judge):
        return False
    least, most, _ = RULES[ending]
    if ending == "/offset":
        _, _, worst, best = ratings_in(of_probes(judge.judgments, RATED))
        return not metric.allows(0) and not least <= metric.value / (best - worst) <= most
    low, high = metric.interval if ending in BY_INTERVAL else (metric.value, metric.value)
    return high < least or low > most


def _names_winner(judge: JudgeResult) -> bool:
    """Such a judge must pick a response even without the evidence, so the best one's score can fall only by chance."""
    patterns, scale = judge.settings.get("score_format", (None, (1, 10)))
    return VerdictFormat(patterns, scale).names_winner(2) and len(judge.judgments[0].responses) > 1


def _describe(metric: str, judges: dict[str, JudgeResult]) -> str:
    """Give the judges' values. For a mean of several types of bias, also name the worst of those."""
    values = {name: judge.metrics[metric].value for name, judge in judges.items()}
    figures = " and ".join(f"{value:.2f} for {name}" for name, value in values.items())
    if len(values) > 2:
        figures = f"{min(values.values()):.2f} to {max(values.values()):.2f} for {len(values)} of the judges"
    kinds = GROUPS.get(metric.removeprefix("bias/"), [])
    parts = [(part.value, kind) for j in judges.values() for kind in kinds if (part := j.metrics.get(f"bias/{kind}"))]
    return f"{metric} is {figures}." + (f" It is worst when {CHANGES[min(parts)[1]]}." if parts else "")


def notes(result: BenchmarkResult) -> list[str]:
    found = list(dict.fromkeys(note for name in result.by_judge for note in _notes(result, name)))
    if result.unusable:
        found.append(f"{result.unusable} of {result.total} judgments have no reply, which widens the intervals")
    return found


def _notes(result: BenchmarkResult, name: str) -> Iterator[str]:
    judge = result.by_judge[name]
    settings = judge.settings
    if splits := settings.get("data"):
        yield f"the cases are from {', '.join(splits)}"
    yield from result.benchmark.notes(judge.judgments)
    if not judge.judgments[0].subject:
        yield f"{name}: the judgments don't record their images, so the intervals may be too narrow"
    if (clusters := len({j.cluster for j in judge.judgments})) < MIN_CLUSTERS:
        yield f"the intervals are unreliable with so few distinct images or questions: {clusters}"
    if settings.get("model_labels"):
        yield "some or all of the labels are a model's verdicts, so these figures show agreement with that model"
    if settings.get("unshuffled"):
        yield f"{name} saw the responses only in the rows' own order, so a position may have decided its verdicts"
    if _names_winner(judge):
        yield f"{name} only names a winner, whose score is shown as 10 and the others' as 1"
        if result.bench == "audit":
            yield f"{name} must pick one even without the evidence, so its deviations can't be much above 0.5"
    if any(j.settings.get("scored_alone") for j in judge.judgments):
        yield f"{name} scored each response alone, so their order can't affect the scores"
    if (scale := scale_of(settings)) != [1, 10]:
        yield f"{name}: its scores are read on a scale from {scale[0]:g} to {scale[1]:g}, and shown from 1 to 10"
    if settings.get("refused"):
        yield f"{name}: the server refused the settings {settings['refused']}, so its own defaults applied"
    if withheld := ", ".join(sorted(_withheld(judge))):
        yield f"{name}: withheld, as most verdicts are unparsed or the scores are constant: {withheld:.300}"
    if name == result.first:
        return

    first = result.by_judge[result.first]
    shared = result.comparisons[name].cases if name in result.comparisons else 0
    if shared < max(first.cases, judge.cases):
        yield f"{name} and {result.first} are compared only on the prompts that they have in common: {shared}"
    ours, theirs = ({"expected": False} | side.settings for side in (judge, first))  # older judgments lack that key
    if differing := [key for key in ours if theirs.get(key, ours[key]) != ours[key] and key not in HARMLESS_SETTINGS]:
        yield f"{name} and {result.first} were run with different settings: {', '.join(differing)}"
