"""Real runs of train.py with and without carry_over or vllm_args: their decoding passes, time and learning."""

import json
import math
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import numpy as np

from pj.case import Group
from pj.config import TYPES, Config
from pj.demo import tiny_model
from pj.demo.shapes import Variant, write_shapes
from pj.engines import Job
from pj.rollout import Sampler
from pj.runtime import HOME, devices
from pj.scripts.launcher import launch
from pj.training.duration import Sizes, draw_lengths
from tools.bench.workloads import Workload

DEMO_STEPS, EXTRA_STEPS = 70, 14  # configs/tiny.py's, and a fifth more


def give_long_tails(median: int) -> None:
    """From now on, each sample ends at a length drawn as in the model on paper, and never at a stop token."""
    jobs = Sampler.jobs

    def lengths_of(group: Group) -> list[int]:
        [drawn] = draw_lengths(np.random.default_rng(group.number), 1, len(group.samples), median)
        return [min(int(length), longest_response(median)) for length in drawn]

    def with_lengths(sampler: Sampler, groups: Any, greedy: bool = False) -> list[Job]:
        sampler.engine.encoder.stop_tokens = set()
        lengths = [n for group in groups for n in lengths_of(group)]
        pairs = zip(jobs(sampler, groups, greedy), lengths, strict=True)
        return [replace(job, sampling=replace(job.sampling, max_tokens=length)) for job, length in pairs]

    Sampler.jobs = with_lengths  # type: ignore[assignment]


def longest_response(median: int) -> int:
    return math.ceil(median * Config.max_response_tokens / Sizes.median_response)


def long_tailed_run(workload: Workload, folder: Path, ranks: int, settings: dict[str, Any]) -> dict[str, float]:
    """One epoch, so that both sides train on the very same lengths. `response_tokens` is their median."""
    config = replace(
        workload.config(folder),
        out_dir=tempfile.mkdtemp(dir=folder),
        max_steps=None,
        max_response_tokens=longest_response(workload.response_tokens),
        micro_batch_tokens=Config.micro_batch_tokens // 2,
        lora_rank=8 * workload.on_gpu,  # so that it fits one GPU, and saves little
        **settings,
    )
    lines = [f"{key} = {value!r}" for key, value in vars(config).items() if key in TYPES and not callable(value)]
    lines += [
        "from tools.bench.workloads import checksum as reward",
        "from tools.bench.real_runs import give_long_tails",
    ]
    (path := folder / "long_tail.py").write_text("\n".join([*lines, f"give_long_tails({workload.response_tokens})"]))
    with patch.object(sys, "argv", ["train.py", str(path)]):
        launch("train.py", ranks)
    steps = _metrics(Path(config.out_dir))
    shutil.rmtree(config.out_dir)
    totals = {key: sum(line[key] for line in steps) for key in ("decode_passes", "seconds", "sample_seconds")}
    tokens = round(sum(line["response_tokens"] for line in steps) * workload.prompts * Config.group_size)
    gap = max(line["engine_gap"] for line in steps)
    return totals | {"tokens": tokens, "stale_share": _stale_share(steps), "largest_engine_gap": gap}


def uneven_demo(seed: int, folder: Path) -> dict[str, Any]:
    """The demo, from a starting model that hesitates for a log-normal number of tokens before it thinks."""
    folder = folder / f"uneven-{seed}"
    write_shapes(folder / "data", seed, Variant(uneven=True))
    with devices.process_group():
        sft_steps = (tiny_model.SEEING_STEPS, tiny_model.JUDGING_STEPS)
        tiny_model.make_starting_model(folder / "data", folder / "start", seed, *sft_steps)

    def train(name: str, **settings: Any) -> list[dict[str, Any]]:
        settings |= {"model": folder / "start", "train_data": folder / "data", "val_data": folder / "data"}
        settings |= {"out_dir": folder / name, "seed": seed, "max_response_tokens": 128, "eval_every": DEMO_STEPS}
        flags = [f"--{key}={value}" for key, value in settings.items()]
        subprocess.run([sys.executable, HOME / "train.py", "tiny", *flags], check=True, stdout=sys.stderr)
        return _metrics(folder / name)

    runs = {
        "plain": train("plain", max_steps=DEMO_STEPS),
        "carry_over": train("carry_over", max_steps=DEMO_STEPS + EXTRA_STEPS, carry_over=16, importance_cap=2),
    }
    return {
        name: {
            "accuracy": {line["step"]: line["val/accuracy"] for line in lines if "val/accuracy" in line},
            "rewards": [line["reward"] for line in lines[1:]],
            "stale_share": _stale_share(lines[1:]),
            "passes_per_step": fmean(line["decode_passes"] for line in lines[1:]),
            "response_tokens": fmean(line["response_tokens"] for line in lines[1:]),
        }
        for name, lines in runs.items()
    }


def _metrics(run: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def _stale_share(steps: list[dict[str, Any]]) -> float:
    return fmean([line["stale_share"] for line in steps], weights=[line["response_tokens"] for line in steps])
