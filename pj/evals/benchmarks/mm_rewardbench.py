from pj.data.layouts import Row
from pj.evals.reward_benchmarks import reward_benchmark

PUBLISHED = {"Proxy-GRM, 7B": {"accuracy": 0.8562}, "R1-Reward, 7B": {"accuracy": 0.822}, "GPT-4o": {"accuracy": 0.708}}


def group_of(row: Row) -> str:
    category = str(row.get("category") or "").lower()
    prefix = str(row.get("id", "")).lower()
    if category == "safety":
        return "bias" if prefix.startswith("pairs") else "toxicity"
    if category == "reasoning":
        return "math" if prefix.startswith("math") else "coding"
    return category


# Where there is no winner, the benchmark's authors flip a coin.
BENCHMARK = reward_benchmark("mm-rewardbench", "syhuggingface/multimodal_rewardbench", 4711, PUBLISHED, group_of, 0.5)
