"""Real runs of train.py with and without carry_over or vllm_args: their decoding passes and their time."""

import math
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import numpy as np

from pj.config import TYPES, Config
from pj.engines.base import Job
from pj.rollout import Sampler
from pj.samples import Group
from pj.scripts.launcher import launch
from pj.training.duration import Sizes, draw_lengths
from pj.training.logs import METRICS, read_lines
from tools.bench.workloads import Workload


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
    steps = read_lines(Path(config.out_dir, METRICS))
    shutil.rmtree(config.out_dir)
    totals = {key: sum(line[key] for line in steps) for key in ("decode_passes", "seconds", "sample_seconds")}
    tokens = round(sum(line["response_tokens"] for line in steps) * workload.prompts * Config.group_size)
    gap = max(line["engine_gap"] for line in steps)
    stale_share = fmean([line["stale_share"] for line in steps], weights=[line["response_tokens"] for line in steps])
    return totals | {"tokens": tokens, "stale_share": stale_share, "largest_engine_gap": gap}
