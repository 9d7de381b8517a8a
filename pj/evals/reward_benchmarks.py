"""What the reward benchmarks share: each is pairs with human labels, scored by its authors' rules."""

from collections.abc import Callable, Iterator, Sequence

from pj.case import Case
from pj.data.layouts import Row
from pj.evals.benchmark import Benchmark, Published, from_cases
from pj.evals.benchmarks import preference
from pj.evals.bootstrap import Bootstrap, Metrics, average
from pj.evals.judgments import BOTH_ORDERS, Judgment, Probe, by_group, grouped
from pj.runtime.errors import UnusableRow


def reward_benchmark(
    name: str,
    dataset: str,
    pairs: int,
    published: Published,  # as Proxy-GRM's and R1-Reward's authors report them
    group_of: Callable[[Row], str] = lambda row: "",
    no_winner: float = 0,  # what equal scores or an unparsed verdict count as
    has_accuracy_plus: bool = False,
) -> Benchmark:
    def named(values: dict) -> dict:
        return {f"{name}/{metric}": value for metric, value in values.items()}

    def credit(judgment: Judgment) -> float:
        has_winner = len(set(judgment.scores or ())) == 2
        return (preference.agreement(judgment) or 0) if has_winner else no_winner

    def metrics(judgments: Sequence[Judgment], bootstrap: Bootstrap) -> Metrics:
        """Each of the two orders is a whole run by the authors' rules, and the metrics are the mean of the two."""
        found = by_group(judgments, lambda own: {"accuracy": bootstrap.mean((j, credit(j)) for j in own)})
        if groups := [metric for key, metric in found.items() if "/" in key]:
            found["accuracy_macro"] = average(groups)
        if has_accuracy_plus:
            by_id = grouped(judgments, lambda j: (j.id, j.probe)).values()
            found["accuracy_plus"] = bootstrap.mean((own[0], all(map(credit, own))) for own in by_id)
        found["ties"] = bootstrap.mean((j, len(set(j.scores or ())) == 1) for j in judgments)
        found["unparsed"] = bootstrap.mean((j, j.scores is None) for j in judgments)
        return named(found)

    def notes(judgments: Sequence[Judgment]) -> Iterator[str]:
        count = len({j.row for j in judgments})
        if count != pairs:
            yield (
                f"these are {count:,} pairs, and the published results are for {pairs:,}, "
                "so they aren't quite comparable"
            )

    counted_as = f"They count as {'half right' if no_winner else 'errors'}."
    descriptions = {
        "accuracy": "The response that people preferred scores higher.",
        "accuracy_macro": "The mean of the groups' accuracies.",
        "accuracy_plus": "Acc+: the share of ids whose every pair is right.",
        "ties": f"Equal scores. {counted_as}",
        "unparsed": f"Verdicts that break the format. {counted_as}",
    }
    return Benchmark(
        named(descriptions),
        from_cases(_probes_of, dataset, group_of),
        metrics,
        preference.outcomes,
        is_public=True,
        is_valid=lambda j: j.probe in BOTH_ORDERS and preference.is_valid(j),
        correct=(f"{name}/accuracy", credit),
        notes=notes,
        published=lambda judgments: {judge: named(row) for judge, row in published.items()},
    )


def _probes_of(case: Case, row: int, group: str, in_pairs: bool) -> list[Probe]:
    if case.size != 2 or case.ranks is None or len(set(case.ranks)) != 2:
        raise UnusableRow("it is not a pair of responses of which one is labelled the better")
    return preference.probes_of(case, row, group, in_pairs)
