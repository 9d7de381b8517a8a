"""Measure speed and memory beside TRL and plain transformers. docs/results.md has the method and the figures.

python bench.py
python bench.py --only vs_trl --json bench.json
"""

import argparse
import os
import platform
import re
import tempfile
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from pj.runtime import devices
from pj.runtime.errors import UserError, exit_on_user_error
from pj.runtime.storage import write_json
from tools.bench.rows import ROWS

FORMAT = 1
NEED_TRL = ("vs_trl", "frozen", "long", "vs_trl_gpu")
NEED_VLLM = ("drafts_gpu", "fp8_cache_gpu", "all_reduce_gpu")


def lacking(row: str, gpu: str | None) -> str | None:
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


def describe_machine() -> dict[str, Any]:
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
    parser.add_argument("--only", nargs="+", choices=ROWS, metavar="ROW", help=f"among {', '.join(ROWS)}")
    parser.add_argument("--json", type=Path, help="write every figure, setting and version to this file")
    arguments = parser.parse_args()

    with exit_on_user_error(), tempfile.TemporaryDirectory() as folder:
        results: dict[str, Any] = {"format": FORMAT, **describe_machine()}
        chosen = arguments.only or list(ROWS)
        if all(lacking(row, results["gpu"]) for row in chosen):
            raise UserError(f"{chosen[0]} can't be measured here: {lacking(chosen[0], results['gpu'])}")
        if arguments.json and not os.access(arguments.json.parent, os.W_OK):
            raise UserError(f"{arguments.json} can't be written: choose a file in a folder that exists")
        for row in chosen:
            if reason := lacking(row, results["gpu"]):
                results[row] = {"not_measured": reason}
                print(f"{row:<14} not measured: {reason}", flush=True)
            else:
                results[row] = ROWS[row](Path(folder))
                for name, value in results[row].items():
                    if isinstance(value, float):  # --json also has the settings, and each side's figures
                        print(f"{row:<14} {name:<17} {value:>9.3g}", flush=True)
            if arguments.json:  # after each row, since a later one may fail
                write_json(arguments.json, results)


if __name__ == "__main__":
    main()
