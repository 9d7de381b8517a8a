"""The rows of the benchmark. Each runs its sides, checks that they did the same job, and returns its figures."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

from pj.config import Config, from_command_line
from tools.bench import arithmetic, carry_over, eight_gpus, generation, judging, own_step, passes, whole_run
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


def long_tail(workload: Workload, folder: Path, engine: str, ranks: int) -> Figures:
    in_own_process(write_inputs, workload, folder, gpu=workload.on_gpu)
    plain, ours = (
        in_own_process(carry_over.long_tailed_run, workload, folder, engine, ranks, extra, gpu=workload.on_gpu)
        for extra in (0, workload.prompts)
    )
    if ours["tokens"] != plain["tokens"]:
        raise RuntimeError(f"the sides did different jobs: {ours['tokens']} tokens for ours, and {plain['tokens']}")
    keys = {"fewer_passes": "decode_passes", "sampling_speedup": "sample_seconds", "speedup": "seconds"}
    settings = asdict(workload) | {"engine": engine, "ranks": ranks}
    ratios = {name: plain[key] / ours[key] for name, key in keys.items()}
    return ratios | {"settings": settings, "ours": ours, "peer": plain}


def stale_demo(folder: Path) -> Figures:
    seeds = [in_own_process(carry_over.uneven_demo, seed, folder) for seed in DEMO_SEEDS]

    def accuracy(side: str, step: int) -> float:
        return fmean(runs[side]["accuracy"][step] for runs in seeds)

    def reward_lost(first: int, last: int) -> float:
        plain, ours = (fmean(r for runs in seeds for r in runs[side]["rewards"][first - 1 : last]) for side in SIDES)
        return plain - ours

    steps = carry_over.DEMO_STEPS
    more_steps = carry_over.DEMO_STEPS + carry_over.EXTRA_STEPS
    return {
        "accuracy_lost": accuracy("plain", steps) - accuracy("carry_over", more_steps),
        "at_equal_steps": accuracy("plain", steps) - accuracy("carry_over", steps),
        "reward_lost_early": reward_lost(21, 40),  # of the samples, while it is still learning
        "reward_lost_late": reward_lost(steps - 19, steps),
        "stale_share": min(runs["carry_over"]["stale_share"] for runs in seeds),
        "seeds": seeds,
    }


def on_paper(measured_mfu: float | None) -> Figures:
    assumed = eight_gpus.Assumed(mfu=measured_mfu) if measured_mfu else eight_gpus.Assumed()
    phases = eight_gpus.mean_step(assumed)
    total = sum(phases.values())
    return {
        "seconds": total,
        "sampling_share": (phases["generate"] + phases["idle"]) / total,
        "idle_share": phases["idle"] / total,
        "phases": phases,
        "speedups": eight_gpus.speedups(assumed),
        "settings": asdict(assumed),
    }


def run_on_paper() -> Figures:
    runs = whole_run.compare(from_command_line(["qwen3_4b_fast"])[0], eight_gpus.Assumed())
    return {
        "exact_speedup": runs["validating apart"]["seconds"] / runs["qwen3_4b"]["seconds"],
        "fast_speedup": runs["validating apart"]["seconds"] / runs["qwen3_4b_fast"]["seconds"],
        "validating_often": runs["validating apart"]["seconds"] / runs["qwen3_4b_fast, validating as often"]["seconds"],
        "runs": runs,
    }
