from pj.evals.reward_benchmarks import reward_benchmark

PUBLISHED = {"Proxy-GRM, 7B": {"accuracy": 0.8294, "accuracy_plus": 0.5652}, "R1-Reward, 7B": {"accuracy": 0.8059}}
BENCHMARK = reward_benchmark("mm-rlhf", "yifanzhang114/MM-RLHF-RewardBench", 170, PUBLISHED, has_accuracy_plus=True)
