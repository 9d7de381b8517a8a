"""The clock and the memory gauge that every side is measured with, and the process that each runs in."""

import multiprocessing
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from itertools import pairwise
from pathlib import Path
from statistics import median
from sys import stderr
from typing import Any, TypeVar
from unittest.mock import patch

import torch

T = TypeVar("T")


def now() -> float:
    """Wall time on a GPU. On a CPU, this process's time on its one thread, which others on the machine disturb less."""
    if not torch.cuda.is_available():
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], object], repeats: int) -> float:
    """The median, after one run that is not timed."""
    work()
    stamps = [now()]
    for _ in range(repeats):
        work()
        stamps.append(now())
    return median_gap(stamps)


def median_gap(stamps: list[float]) -> float:
    return median(later - earlier for earlier, later in pairwise(stamps))


def peak_bytes() -> int:
    """Of the whole process, libraries included; or of the tensors on the GPU."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def in_own_process(work: Callable[..., T], *arguments: Any, gpu: bool = False) -> T:
    """So that no side inherits another's memory or warm caches."""
    on_one_thread = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"), "1")
    settings = {} if gpu else on_one_thread | {"CUDA_VISIBLE_DEVICES": ""}
    with patch.dict(os.environ, settings), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_on_stderr, work, *arguments).result()


def _on_stderr(work: Callable[..., T], *arguments: Any) -> T:
    with redirect_stdout(stderr):  # stdout is for the table
        return work(*arguments)
