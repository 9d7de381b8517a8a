from pj.data.layouts import Row
from pj.evals.reward_benchmarks import reward_benchmark

PUBLISHED = {
    "Proxy-GRM, 7B": {"accuracy": 0.7522, "accuracy_macro": 0.7393},
    "R1-Reward, 7B": {"accuracy": 0.7192},
    "GPT-4o": {"accuracy": 0.658},
}


def group_of(row: Row) -> str:
    """Tell the group by the id's prefix. VLMEvalKit's copy has no ids, but names the group."""
    prefix = str(row.get("id", "")).lower()
    if prefix.startswith(("rlaif", "rlhf", "hallucination")):
        return "hallucination"
    if prefix.startswith(("mathverse", "mmmu")):
        return "reasoning"
    return str(row["category"]).lower() if (not prefix or prefix.isdigit()) and row.get("category") else "general"


BENCHMARK = reward_benchmark("vl-rewardbench", "MMInstruction/VL-RewardBench", 1247, PUBLISHED, group_of)
