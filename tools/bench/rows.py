"""The rows of the benchmark. Each runs its sides, checks that they did the same job, and returns its figures."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

from pj.config import Config, from_command_line
from pj.training.duration import Sizes, seconds_by_phase
from tools.bench import arithmetic, generation, judging, own_step, passes, real_runs
from tools.bench.measure import in_own_process
from tools.bench.workloads import SMOLVLM, Workload, write_inputs

Figures = dict[str, Any]

SHORT = Workload(SMOLVLM, image_side=512, prompt_tokens=310, response_tokens=32)
FROZEN = replace(SHORT, freeze_vision=True)
LONG = Workload("qwen3-44m", image_side=384, prompt_tokens=350, response_tokens=350)
FULL_SIZE = Workload("qwen3-4b", image_side=1024, prompt_tokens=1500, response_tokens=1000, prompts=4, on_gpu=True)
WHOLE_STEP_GPU = replace(FULL_SIZE, model="qwen3-2b", response_tokens=256, prompts=8)
RECURRENT = Workload("qwen3.5-44m", image_side=384, prompt_tokens=450, response_tokens=150, prompts=1)
LONG_TAIL = Workload("qwen3-1m", image_side=64, prompt_tokens=200, response_tokens=32, prompts=64, rows=64 * 24)
LONG_TAIL_GPU = replace(FULL_SIZE, image_side=256, prompt_tokens=300, response_tokens=16, prompts=16, rows=16 * 8)
DECODING_GPU = replace(FULL_SIZE, response_tokens=256, prompts=8, rows=8 * 3)  # one GPU's share of three steps
DRAFTS = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 2}}
FP8_CACHE = {"kv_cache_dtype": "fp8"}
FAST_ALL_REDUCE = {"disable_custom_all_reduce": False}
DEMO_SEEDS = range(5)
SIDES = ("plain", "carry_over")


@cache  # several rows ask for the same step
def run(side: Callable[[Workload, Path], Figures], workload: Workload, folder: Path) -> Figures:
    in_own_process(write_inputs, workload, folder, gpu=workload.on_gpu)
    return in_own_process(side, workload, folder, gpu=workload.on_gpu)


def compared(workload: Workload, ours: Figures, peer: Figures, *equal: str) -> Figures:
    for key in equal:
        if ours[key] != peer[key]:
            raise RuntimeError(f"the sides did different jobs: {key} is {ours[key]} for ours, and {peer[key]}")
    ratios = {"speedup": peer["seconds"] / ours["seconds"], "memory_ratio": ours["peak_bytes"] / peer["peak_bytes"]}
    return ratios | {"settings": asdict(workload) | {"group_size": Config.group_size}, "ours": ours, "peer": peer}


def against_trl(workload: Workload, folder: Path) -> Figures:
    from tools.bench import trl_step  # the other rows work without TRL

    ours, trl, floor = (run(side, workload, folder) for side in (own_step.steps, trl_step.steps, arithmetic.floor))
    ours = ours | {"prompt_tokens": workload.prompt_tokens}  # write_inputs has checked that
    figures = compared(workload, ours, trl, "prompt_tokens", "response_tokens", "mixed_groups", "trained_parameters")
    return figures | {"floor": floor, "times_the_floor": ours["seconds"] / floor["seconds"]}


def against_generate(workload: Workload, folder: Path) -> Figures:
    return compared(workload, run(generation.ours, workload, folder), run(generation.plain, workload, folder), "tokens")


def against_encoding_again(workload: Workload, folder: Path) -> Figures:
    return compared(workload, run(judging.shared, workload, folder), run(judging.apart, workload, folder), "replies")


def against_padding(workload: Workload, folder: Path) -> Figures:
    ours = run(passes.ours, workload, folder)
    plain = run(passes.plain, workload, folder)
    if abs(ours["mean_logprob"] - plain["mean_logprob"]) > (0.02 if workload.on_gpu else 1e-5):
        raise RuntimeError(f"the sides computed different log-probs: {ours} and {plain}")
    return compared(workload, ours, plain) | {"mfu": ours["mfu"]}


def outside_the_model(folder: Path) -> Figures:
    workloads = {"vs_trl": SHORT, "frozen": FROZEN, "long": LONG}
    shares = {name: run(own_step.steps, workload, folder)["outside_share"] for name, workload in workloads.items()}
    return {"largest_share": max(shares.values()), "shares": shares}


def tenfold(job: Workload, key: str, folder: Path) -> Figures:
    """A ratio is of the whole cost. A growth leaves out the fixed part: it is 1 if linear, and 10 if quadratic."""
    sizes = [getattr(job, key) // 10, getattr(job, key), getattr(job, key) * 10]
    runs = [run(own_step.steps, replace(job, **{key: size}), folder) for size in sizes]
    figures: Figures = {"settings": asdict(job), "sizes": sizes, "runs": runs}
    for name, figure in {"startup": "startup_seconds", "memory": "peak_bytes", "step": "seconds"}.items():
        least, middle, most = (one[figure] for one in runs)
        growth = (most - middle) / (10 * (middle - least)) if middle > least else None  # else noise hides it
        figures |= {f"{name}_ratio": most / middle, f"{name}_growth": growth}
    return figures


def long_tail(workload: Workload, folder: Path, ranks: int, change: Figures, **common: Any) -> Figures:
    """Two runs on the same long-tailed lengths, with the config keys `common`: without `change`, and with it."""
    in_own_process(write_inputs, workload, folder, gpu=workload.on_gpu)
    plain, ours = (
        in_own_process(real_runs.long_tailed_run, workload, folder, ranks, settings, gpu=workload.on_gpu)
        for settings in (common, common | change)
    )
    if ours["tokens"] != plain["tokens"]:
        raise RuntimeError(f"the sides did different jobs: {ours['tokens']} tokens for ours, and {plain['tokens']}")
    keys = {"fewer_passes": "decode_passes", "sampling_speedup": "sample_seconds", "speedup": "seconds"}
    ratios = {name: plain[key] / ours[key] for name, key in keys.items()}
    settings = asdict(workload) | common | change | {"ranks": ranks}
    return ratios | {"engine_gap": ours["largest_engine_gap"], "settings": settings, "ours": ours, "peer": plain}


def with_carry_over(workload: Workload, folder: Path, engine: str, ranks: int) -> Figures:
    return long_tail(workload, folder, ranks, {"carry_over": workload.prompts, "importance_cap": 2.0}, engine=engine)


def with_vllm_args(vllm_args: Figures, folder: Path, ranks: int = 1, **common: Any) -> Figures:
    change = {"vllm_args": vllm_args}
    return long_tail(DECODING_GPU, folder, ranks, change, engine="vllm", tensor_parallel=ranks, **common)


def with_drafts(folder: Path) -> Figures:
    """Random weights bound the gain. Sampled, they accept almost no draft. Nearly greedy, they tend to loop."""
    looping = with_vllm_args(DRAFTS, folder, temperature=0.01)
    return with_vllm_args(DRAFTS, folder) | {"if_repetitive": looping["sampling_speedup"], "repetitive": looping}


def against_torchs_kernel(workload: Workload, folder: Path) -> Figures:
    ours = run(passes.ours, workload, folder)
    return compared(workload, ours, run(passes.without_flash_attn, workload, folder))


def stale_demo(folder: Path) -> Figures:
    seeds = [in_own_process(real_runs.uneven_demo, seed, folder) for seed in DEMO_SEEDS]

    def accuracy(side: str, step: int) -> float:
        return fmean(runs[side]["accuracy"][step] for runs in seeds)

    def reward_lost(first: int, last: int) -> float:
        plain, ours = (fmean(r for runs in seeds for r in runs[side]["rewards"][first - 1 : last]) for side in SIDES)
        return plain - ours

    steps = real_runs.DEMO_STEPS
    more_steps = real_runs.DEMO_STEPS + real_runs.EXTRA_STEPS
    return {
        "accuracy_lost": accuracy("plain", steps) - accuracy("carry_over", more_steps),
        "at_equal_steps": accuracy("plain", steps) - accuracy("carry_over", steps),
        "reward_lost_early": reward_lost(21, 40),  # of the samples, while it is still learning
        "reward_lost_late": reward_lost(steps - 19, steps),
        "stale_share": min(runs["carry_over"]["stale_share"] for runs in seeds),
        "seeds": seeds,
    }


def on_paper() -> Figures:
    """The 4B recipe's whole run on eight H100s, by the model that --dry_run uses, and what each change would gain."""
    changes = {
        "two_gpu_engines": Config(tensor_parallel=2),
        "four_gpu_engines": Config(tensor_parallel=4),
        "fast_recipe": from_command_line(["qwen3_4b_fast"])[0],
        "8192_tokens": Config(max_response_tokens=8192),
    }
    phases = seconds_by_phase(Config(), Sizes())
    total = sum(phases.values())
    speedups = {name: total / sum(seconds_by_phase(config, Sizes()).values()) for name, config in changes.items()}
    return speedups | {"hours": total / 3600, "sampling_share": phases["sampling"] / total, "settings": asdict(Sizes())}
