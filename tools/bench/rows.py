"""The rows of the benchmark. Each runs its sides, checks that they did the same job, and returns its figures."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from pj.config import Config
from pj.config_files import from_command_line
from pj.training.duration import Sizes, seconds_by_phase
from tools.bench import generation, own_step, passes, real_runs
from tools.bench.measure import in_own_process
from tools.bench.workloads import SMOLVLM, Workload, write_inputs

Figures = dict[str, Any]

SHORT = Workload(SMOLVLM, image_side=512, prompt_tokens=310, response_tokens=32)
LONG = Workload("qwen3-44m", image_side=384, prompt_tokens=350, response_tokens=350)
FULL_SIZE = Workload("qwen3-4b", image_side=1024, prompt_tokens=1500, response_tokens=1000, prompts=4, on_gpu=True)
WHOLE_STEP = replace(FULL_SIZE, model="qwen3-2b", response_tokens=256, prompts=8, rows=8 * 4, timed_steps=3)
LONG_TAIL = replace(FULL_SIZE, image_side=256, prompt_tokens=300, response_tokens=16, prompts=16, rows=16 * 8)
DECODING = replace(FULL_SIZE, response_tokens=256, prompts=8, rows=8 * 3)  # one GPU's share of three steps
DRAFTS = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 2}}


@cache  # a process takes many seconds to start
def prepare(workload: Workload, folder: Path) -> None:
    in_own_process(write_inputs, workload, folder, gpu=workload.on_gpu)


@cache  # several rows ask for the same step
def run(side: Callable[[Workload, Path], Figures], workload: Workload, folder: Path) -> Figures:
    prepare(workload, folder)
    return in_own_process(side, workload, folder, gpu=workload.on_gpu)


def compared(workload: Workload, ours: Figures, peer: Figures, *equal: str) -> Figures:
    for key in equal:
        if ours[key] != peer[key]:
            raise RuntimeError(f"the sides did different jobs: {key} is {ours[key]} for ours, and {peer[key]}")
    ratios = {"speedup": peer["seconds"] / ours["seconds"], "memory_ratio": ours["peak_bytes"] / peer["peak_bytes"]}
    return ratios | {"settings": asdict(workload) | {"group_size": Config.group_size}, "ours": ours, "peer": peer}


def against_trl(workload: Workload, folder: Path) -> Figures:
    from tools.bench import trl_step  # the other rows work without TRL

    ours = run(own_step.steps, workload, folder) | {"prompt_tokens": workload.prompt_tokens}  # write_inputs checks it
    trl = run(trl_step.steps, workload, folder)
    return compared(workload, ours, trl, "prompt_tokens", "response_tokens", "mixed_groups", "trained_parameters")


def against_generate(workload: Workload, folder: Path) -> Figures:
    return compared(workload, run(generation.ours, workload, folder), run(generation.plain, workload, folder), "tokens")


def against_padding(workload: Workload, folder: Path) -> Figures:
    ours = run(passes.ours, workload, folder)
    plain = run(passes.plain, workload, folder)
    if abs(ours["mean_logprob"] - plain["mean_logprob"]) > (0.02 if workload.on_gpu else 1e-5):
        raise RuntimeError(f"the sides computed different log-probs: {ours} and {plain}")
    return compared(workload, ours, plain)


def long_tail(workload: Workload, folder: Path, ranks: int, change: Figures, **common: Any) -> Figures:
    """Two runs on the same long-tailed lengths, with the config keys `common`: without `change`, and with it."""
    prepare(workload, folder)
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


def with_carry_over(workload: Workload, folder: Path) -> Figures:
    return long_tail(workload, folder, 1, {"carry_over": workload.prompts, "importance_cap": 2.0}, engine="auto")


def with_vllm_args(vllm_args: Figures, folder: Path, ranks: int = 1, **common: Any) -> Figures:
    change = {"vllm_args": vllm_args}
    return long_tail(DECODING, folder, ranks, change, engine="vllm", tensor_parallel=ranks, **common)


def with_drafts(folder: Path) -> Figures:
    """Random weights bound the gain. Sampled, they accept almost no draft. Nearly greedy, they tend to loop."""
    looping = with_vllm_args(DRAFTS, folder, temperature=0.01)
    return with_vllm_args(DRAFTS, folder) | {"if_repetitive": looping["sampling_speedup"], "repetitive": looping}


def against_torchs_kernel(workload: Workload, folder: Path) -> Figures:
    ours = run(passes.ours, workload, folder)
    return compared(workload, ours, run(passes.without_flash_attn, workload, folder))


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
    sampling_share = 1 - phases["training"] / total  # validation's too
    return {"hours": total / 3600, "sampling_share": sampling_share, **speedups, "settings": asdict(Sizes())}


ROWS: dict[str, Callable[[Path], Figures]] = {
    "vs_trl": partial(against_trl, SHORT),
    "frozen": partial(against_trl, replace(SHORT, freeze_vision=True)),
    "long": partial(against_trl, LONG),
    "vs_trl_gpu": partial(against_trl, WHOLE_STEP),
    "passes": partial(against_padding, FULL_SIZE),
    "engine_gpu": partial(against_generate, replace(FULL_SIZE, prompts=8)),
    "long_tail_gpu": partial(with_carry_over, LONG_TAIL),
    "drafts_gpu": with_drafts,
    "fp8_cache_gpu": partial(with_vllm_args, {"kv_cache_dtype": "fp8"}),
    "all_reduce_gpu": partial(with_vllm_args, {"disable_custom_all_reduce": False}, ranks=2),
    "flash_attn_gpu": partial(against_torchs_kernel, FULL_SIZE),
    "on_paper": lambda folder: on_paper(),
}
