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
    "on_paper": ["seconds", "sampling_share", "idle_share"],
    "run_on_paper": ["exact_speedup", "fast_speedup", "validating_often"],
}
NEED_TRL = ("vs_trl", "frozen", "long", "vs_trl_gpu")
NEED_A_GPU = ("vs_trl_gpu", "passes", "engine_gpu", "long_tail_gpu")


def measure(row: str, folder: Path, earlier: dict[str, Any]) -> dict[str, Any]:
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
        "long_tail": lambda: rows.long_tail(rows.LONG_TAIL, folder, "vllm", ranks=2),
        "long_tail_gpu": lambda: rows.long_tail(rows.LONG_TAIL_GPU, folder, "auto", ranks=1),
        "stale_demo": lambda: rows.stale_demo(folder),
        "on_paper": lambda: rows.on_paper(earlier.get("passes", {}).get("mfu")),
        "run_on_paper": rows.run_on_paper,
    }[row]()


def lacking(row: str, gpu: str | None) -> str | None:
    if row in NEED_TRL and find_spec("trl") is None:
        return "it needs TRL: run `make setup-bench`"
    if row == "long_tail" and find_spec("vllm") is None:
        return "it needs vLLM: run it with .venv-vllm/bin/python, which `make test-vllm` creates"
    if row in NEED_A_GPU and not gpu:
        from pj.runtime import devices

        return "it needs a GPU of 80 GB" + ("" if devices.gpu_count() else f", and {devices.why_no_gpu()}")
    return None


def line(row: str, name: str, value: float | None) -> str:
    figure = "too small to measure" if value is None else f"{value:>9.3f}"
    return f"{row:<13} {name:<17} {figure}"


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
        for row in arguments.only or ():
            if reason := lacking(row, results["gpu"]):
                raise UserError(f"{row} can't be measured here: {reason}")
        if arguments.json and not os.access(arguments.json.parent, os.W_OK):
            raise UserError(f"{arguments.json} can't be written: choose a file in a folder that exists")
        for row in arguments.only or PRINTED:
            if reason := lacking(row, results["gpu"]):
                results[row] = {"not_measured": reason}
                print(f"{row:<13} not measured: {reason}", flush=True)
            else:
                results[row] = measure(row, Path(folder), results)
                print(*(line(row, name, results[row][name]) for name in PRINTED[row]), sep="\n", flush=True)
            if arguments.json:  # after each row, since all of them take over an hour
                write_json(arguments.json, results)


if __name__ == "__main__":
    main()
