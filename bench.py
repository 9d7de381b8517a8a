"""Measure speed and memory beside TRL and plain transformers. docs/results.md has the method and the figures.

python bench.py
python bench.py --only vs_trl --json bench.json
"""

import argparse
import os
import platform
import re
import tempfile
from dataclasses import replace
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pj.runtime.errors import UserError, exit_on_user_error

FORMAT = 1
PRINTED = {  # by row. --json has all of its figures
    "vs_trl": ["speedup", "memory_ratio", "times_the_floor"],
    "frozen": ["speedup", "memory_ratio", "times_the_floor"],
    "long": ["speedup", "memory_ratio", "times_the_floor"],
    "vs_trl_gpu": ["speedup", "memory_ratio", "times_the_floor"],
    "passes": ["speedup", "mfu"],
    "passes_qwen35": ["speedup", "memory_ratio"],
    "engine": ["speedup"],
    "engine_long": ["speedup"],
    "engine_gpu": ["speedup"],
    "judging": ["speedup", "memory_ratio"],
    "outside": ["largest_share"],
    "more_data": ["startup_growth", "memory_ratio"],
    "longer": ["startup_ratio", "memory_growth", "step_growth"],
    "long_tail": ["fewer_passes", "sampling_speedup", "speedup"],
    "long_tail_gpu": ["fewer_passes", "sampling_speedup", "speedup"],
    "stale_demo": ["accuracy_lost", "at_equal_steps", "stale_share", "reward_lost_early", "reward_lost_late"],
    "drafts_gpu": ["sampling_speedup", "if_repetitive", "engine_gap"],
    "fp8_cache_gpu": ["sampling_speedup", "engine_gap"],
    "all_reduce_gpu": ["sampling_speedup", "engine_gap"],
    "flash_attn_gpu": ["speedup"],
    "on_paper": ["hours", "sampling_share", "two_gpu_engines", "four_gpu_engines", "fast_recipe", "8192_tokens"],
}
NEED_TRL = ("vs_trl", "frozen", "long", "vs_trl_gpu")
NEED_VLLM = ("long_tail", "drafts_gpu", "fp8_cache_gpu", "all_reduce_gpu")


def measure(row: str, folder: Path) -> dict[str, Any]:
    from tools.bench import rows

    return {
        "vs_trl": lambda: rows.against_trl(rows.SHORT, folder),
        "frozen": lambda: rows.against_trl(rows.FROZEN, folder),
        "long": lambda: rows.against_trl(rows.LONG, folder),
        "vs_trl_gpu": lambda: rows.against_trl(rows.WHOLE_STEP_GPU, folder),
        "passes": lambda: rows.against_padding(rows.FULL_SIZE, folder),
        "passes_qwen35": lambda: rows.against_padding(rows.RECURRENT, folder),
        "engine": lambda: rows.against_generate(rows.SHORT, folder),
        "engine_long": lambda: rows.against_generate(rows.LONG, folder),
        "engine_gpu": lambda: rows.against_generate(replace(rows.FULL_SIZE, prompts=8), folder),
        "judging": lambda: rows.against_encoding_again(replace(rows.SHORT, prompts=8), folder),
        "outside": lambda: rows.outside_the_model(folder),
        "more_data": lambda: rows.tenfold(replace(rows.LONG, response_tokens=8, rows=500), "rows", folder),
        "longer": lambda: rows.tenfold(replace(rows.LONG, response_tokens=100, prompts=1), "response_tokens", folder),
        "long_tail": lambda: rows.with_carry_over(rows.LONG_TAIL, folder, "vllm", ranks=2),
        "long_tail_gpu": lambda: rows.with_carry_over(rows.LONG_TAIL_GPU, folder, "auto", ranks=1),
        "stale_demo": lambda: rows.stale_demo(folder),
        "drafts_gpu": lambda: rows.with_drafts(folder),
        "fp8_cache_gpu": lambda: rows.with_vllm_args(rows.FP8_CACHE, folder),
        "all_reduce_gpu": lambda: rows.with_vllm_args(rows.FAST_ALL_REDUCE, folder, ranks=2),
        "flash_attn_gpu": lambda: rows.against_torchs_kernel(rows.FULL_SIZE, folder),
        "on_paper": rows.on_paper,
    }[row]()


def lacking(row: str, gpu: str | None) -> str | None:
    from pj.runtime import devices

    if row in NEED_TRL and find_spec("trl") is None:
        return "it needs TRL: run `make setup-bench`"
    if (row.endswith("_gpu") or row == "passes") and not gpu:
        return "it needs a GPU of 80 GB" + ("" if devices.gpu_count() else f", and {devices.why_no_gpu()}")
    if row in NEED_VLLM and find_spec("vllm") is None:
        return "it needs vLLM: run it with .venv-vllm/bin/python, which `make test-vllm` creates"
    if row == "all_reduce_gpu" and devices.gpu_count() < 2:
        return "it needs two GPUs"
    if row == "flash_attn_gpu" and find_spec("flash_attn") is None:
        return "it needs flash-attn"
    return None


def line(row: str, name: str, value: float | None) -> str:
    figure = "too small to measure" if value is None else f"{value:>9.3f}"
    return f"{row:<14} {name:<17} {figure}"


def describe_machine() -> dict[str, Any]:
    import torch

    large = torch.cuda.is_available() and torch.cuda.get_device_properties().total_memory > 75 * 2**30
    cpus = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = [name for name in ("torch", "transformers", "trl", "flash_attn") if find_spec(name)]
    return {
        "cpu": cpus[0] if cpus else platform.machine(),
        "cpu_threads": 1,
        "gpu": torch.cuda.get_device_name() if large else None,
        "versions": {"python": platform.python_version()} | {name: metadata.version(name) for name in packages},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=PRINTED, metavar="ROW", help=f"among {', '.join(PRINTED)}")
    parser.add_argument("--json", type=Path, help="write every figure, setting and version to this file")
    arguments = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from pj.runtime.storage import write_json

    with exit_on_user_error(), tempfile.TemporaryDirectory() as folder:
        results: dict[str, Any] = {"format": FORMAT, **describe_machine()}
        chosen = arguments.only or list(PRINTED)
        if all(lacking(row, results["gpu"]) for row in chosen):
            raise UserError(f"{chosen[0]} can't be measured here: {lacking(chosen[0], results['gpu'])}")
        if arguments.json and not os.access(arguments.json.parent, os.W_OK):
            raise UserError(f"{arguments.json} can't be written: choose a file in a folder that exists")
        for row in chosen:
            if reason := lacking(row, results["gpu"]):
                results[row] = {"not_measured": reason}
                print(f"{row:<14} not measured: {reason}", flush=True)
            else:
                results[row] = measure(row, Path(folder))
                print(*(line(row, name, results[row][name]) for name in PRINTED[row]), sep="\n", flush=True)
            if arguments.json:  # after each row, since all of them take over an hour
                write_json(arguments.json, results)


if __name__ == "__main__":
    main()
