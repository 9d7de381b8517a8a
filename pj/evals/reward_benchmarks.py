"""VL-RewardBench, Multimodal RewardBench and MM-RLHF-RewardBench: pairs with human labels, by their authors' rules."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from pj.case import Case
from pj.data.layouts import Row
from pj.evals import preference
from pj.evals.bootstrap import Bootstrap, Metrics, average
from pj.evals.judgments import Judgment, Probe, by_group, grouped
from pj.runtime.errors import UnusableRow


def _vl_group(row: Row) -> str:
    """By the id's prefix. VLMEvalKit's copy has no ids, but names the group."""
    prefix = str(row.get("id", "")).lower()
    if prefix.startswith(("rlaif", "rlhf", "hallucination")):
        return "hallucination"
    if prefix.startswith(("mathverse", "mmmu")):
        return "reasoning"
    return str(row["category"]).lower() if (not prefix or prefix.isdigit()) and row.get("category") else "general"


def _multimodal_group(row: Row) -> str:
    category, prefix = str(row.get("category") or "").lower(), str(row.get("id", "")).lower()
    if category == "safety":
        return "bias" if prefix.startswith("pairs") else "toxicity"
    if category == "reasoning":
        return "math" if prefix.startswith("math") else "coding"
    return category


class Rules(NamedTuple):
    dataset: str  # on the hub
    pairs: int
    group: Callable[[Row], str]  # from a row with its keys in lower case
    no_winner: float  # what equal scores or an unparsed verdict count as
    published: dict[str, dict[str, float]]  # as Proxy-GRM's and R1-Reward's authors report them


BENCHMARKS = {
    "vl-rewardbench": Rules(
        "MMInstruction/VL-RewardBench",
        1247,
        _vl_group,
        0,
        {
            "Proxy-GRM, 7B": {"accuracy": 0.7522, "accuracy_macro": 0.7393},
            "R1-Reward, 7B": {"accuracy": 0.7192},
            "GPT-4o": {"accuracy": 0.658},
        },
    ),
    "mm-rewardbench": Rules(
        "syhuggingface/multimodal_rewardbench",
        4711,
        _multimodal_group,
        0.5,  # its authors flip a coin
        {"Proxy-GRM, 7B": {"accuracy": 0.8562}, "R1-Reward, 7B": {"accuracy": 0.822}, "GPT-4o": {"accuracy": 0.708}},
    ),
    "mm-rlhf": Rules(
        "yifanzhang114/MM-RLHF-RewardBench",
        170,
        lambda row: "",
        0,
        {"Proxy-GRM, 7B": {"accuracy": 0.8294, "accuracy_plus": 0.5652}, "R1-Reward, 7B": {"accuracy": 0.8059}},
    ),
}
DESCRIPTIONS = {
    f"{bench}/{name}": description
    for bench, rules in BENCHMARKS.items()
    for name, description in {
        "accuracy": "The response that people preferred scores higher.",
        "accuracy_macro": "The mean of the groups' accuracies.",
        "accuracy_plus": "Acc+: the share of ids whose every pair is right.",
        "ties": f"Equal scores. They count as {'half right' if rules.no_winner else 'errors'}.",
        "unparsed": f"Verdicts that break the format. They count as {'half right' if rules.no_winner else 'errors'}.",
    }.items()
}
outcomes = preference.outcomes


def probes_of(case: Case, row: int, group: str, in_pairs: bool) -> list[Probe]:
    if case.size != 2 or case.ranks is None or len(set(case.ranks)) != 2:
        raise UnusableRow("it is not a pair of responses of which one is labelled the better")
    return preference.probes_of(case, row, group, in_pairs)


def metrics(judgments: Sequence[Judgment], bootstrap: Bootstrap) -> Metrics:
    """Each of the two orders is a whole run by the authors' rules, and the metrics are the mean of the two."""
    bench = judgments[0].bench
    found = by_group(judgments, lambda own: {"accuracy": bootstrap.mean((j, _credit(j)) for j in own)})
    if groups := [metric for name, metric in found.items() if "/" in name]:
        found["accuracy_macro"] = average(groups)
    if bench == "mm-rlhf":
        by_id = grouped(judgments, lambda j: (j.id, j.probe)).values()
        found["accuracy_plus"] = bootstrap.mean((pairs[0], all(map(_credit, pairs))) for pairs in by_id)
    found["ties"] = bootstrap.mean((j, len(set(j.scores or ())) == 1) for j in judgments)
    found["unparsed"] = bootstrap.mean((j, j.scores is None) for j in judgments)
    return {f"{bench}/{name}": metric for name, metric in found.items()}


def notes(judgments: Sequence[Judgment]) -> Iterator[str]:
    pairs, whole = len({j.row for j in judgments}), BENCHMARKS[judgments[0].bench].pairs
    if pairs != whole:
        yield f"these are {pairs:,} pairs, and the published results are for {whole:,}, so they aren't quite comparable"


def published(judgments: Sequence[Judgment]) -> dict[str, dict[str, float]]:
    bench = judgments[0].bench
    rows = BENCHMARKS[bench].published.items()
    return {judge: {f"{bench}/{name}": value for name, value in row.items()} for judge, row in rows}


def _credit(judgment: Judgment) -> float:
    has_winner = len(set(judgment.scores or ())) == 2
    return (preference.agreement(judgment) or 0) if has_winner else BENCHMARKS[judgment.bench].no_winner
