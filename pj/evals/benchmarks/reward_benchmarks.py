"""VL-RewardBench, Multimodal RewardBench and MM-RLHF-RewardBench: pairs with human labels, by their authors' rules."""

from collections.abc import Callable, Iterator

from pj.case import Case
from pj.evals.benchmark import Benchmark, Published, by_group, from_cases, prefixed
from pj.evals.benchmarks import preference
from pj.evals.bootstrap import Bootstrap, Metrics, average
from pj.evals.judgments import Judgment, Judgments, Probe, grouped
from pj.runtime.errors import UnusableRow

PUBLISHED: dict[str, Published] = {  # as Proxy-GRM's and R1-Reward's authors report them
    "vl-rewardbench": {
        "Proxy-GRM, 7B": {"accuracy": 0.7522, "accuracy_macro": 0.7393},
        "R1-Reward, 7B": {"accuracy": 0.7192},
        "GPT-4o": {"accuracy": 0.658},
    },
    "mm-rewardbench": {
        "Proxy-GRM, 7B": {"accuracy": 0.8562},
        "R1-Reward, 7B": {"accuracy": 0.822},
        "GPT-4o": {"accuracy": 0.708},
    },
    "mm-rlhf": {"Proxy-GRM, 7B": {"accuracy": 0.8294, "accuracy_plus": 0.5652}, "R1-Reward, 7B": {"accuracy": 0.8059}},
}


def vl_group(row_id: str, category: str) -> str:
    """Tell the group by the id's prefix. VLMEvalKit's copy has no ids, but names the group."""
    if row_id.startswith(("rlaif", "rlhf", "hallucination")):
        return "hallucination"
    if row_id.startswith(("mathverse", "mmmu")):
        return "reasoning"
    return category if row_id.isdigit() and category else "general"


def multimodal_group(row_id: str, category: str) -> str:
    if category == "safety":
        return "bias" if row_id.startswith("pairs") else "toxicity"
    if category == "reasoning":
        return "math" if row_id.startswith("math") else "coding"
    return category


def reward_benchmark(
    name: str, dataset: str, pairs: int, group_of: Callable[[str, str], str] | None, no_winner: float = 0
) -> Benchmark:
    """`no_winner` is what equal scores or an unparsed verdict count as."""

    def probes_of(case: Case, row: int, source: str, in_pairs: bool) -> list[Probe]:
        if sorted(case.places) != [0, 1]:
            raise UnusableRow("it is not a pair of responses of which one is labelled the better")
        category = next((str(cell) for key, cell in case.row.items() if key.lower() == "category" and cell), "")
        return preference.probes_of(case, row, group_of(str(case.id).lower(), category.lower()) if group_of else "")

    def credit(judgment: Judgment) -> float:
        return (preference.agreement(judgment) or 0) if judgment.spread else no_winner

    def metrics(judgments: Judgments, bootstrap: Bootstrap) -> Metrics:
        """Each of the two orders is a whole run by the authors' rules, and the metrics are the mean of the two."""
        found = by_group(judgments, lambda part: {"accuracy": bootstrap.mean((j, credit(j)) for j in part)})
        if group_of:
            found["accuracy_macro"] = average(metric for key, metric in found.items() if "/" in key)
        else:
            by_id = grouped(judgments, lambda j: (j.id, j.probe)).values()
            found["accuracy_plus"] = bootstrap.mean((alike[0], all(map(credit, alike))) for alike in by_id)
        found["ties"] = bootstrap.mean((j, len(set(j.scores or ())) == 1) for j in judgments)
        found["unparsed"] = bootstrap.mean((j, j.scores is None) for j in judgments)
        return prefixed(f"{name}/", found)

    def notes(judgments: Judgments) -> Iterator[str]:
        if (count := len({j.row for j in judgments})) != pairs:
            yield f"these are {count:,} pairs, and the published results are for {pairs:,}, so they aren't comparable"

    counted_as = f"They count as {'half right' if no_winner else 'errors'}."
    descriptions = {
        "accuracy": "The response that people preferred scores higher.",
        "accuracy_macro": "The mean of the groups' accuracies.",
        "accuracy_plus": "Acc+: the share of ids whose every pair is right.",
        "ties": f"Equal scores. {counted_as}",
        "unparsed": f"Verdicts that break the format. {counted_as}",
    }
    return Benchmark(
        descriptions=prefixed(f"{name}/", descriptions),
        load=from_cases(probes_of, dataset),
        metrics=metrics,
        outcomes=preference.outcomes,
        is_public=True,
        choices=preference.choices,
        credit_for_confidence=(f"{name}/accuracy", credit),
        notes=notes,
        published=lambda judgments: {judge: prefixed(f"{name}/", row) for judge, row in PUBLISHED[name].items()},
    )


REWARD_BENCHMARKS = {
    "vl-rewardbench": reward_benchmark("vl-rewardbench", "MMInstruction/VL-RewardBench", 1247, vl_group),
    "mm-rlhf": reward_benchmark("mm-rlhf", "yifanzhang114/MM-RLHF-RewardBench", 170, None),
    # Where there is no winner, this one's authors flip a coin.
    "mm-rewardbench": reward_benchmark(
        "mm-rewardbench", "syhuggingface/multimodal_rewardbench", 4711, multimodal_group, no_winner=0.5
    ),
}
