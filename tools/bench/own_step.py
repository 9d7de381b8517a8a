"""train.py's own loop, with a stopwatch at the end of each step."""

import shutil
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import train
from pj.config import Config
from pj.runtime import devices
from pj.training.inputs import Inputs, load_inputs
from pj.training.run import Run
from tools.bench.measure import median_gap, now, peak_bytes
from tools.bench.workloads import Workload

IN_THE_MODEL = ("vision", "generate", "old", "reference", "update", "sync")


def steps(workload: Workload, folder: Path) -> dict[str, Any]:
    config = workload.config(folder)
    record = Run.record
    stamps = [now()]  # then at the loop's start, and after each step
    lines = []
    trained = []

    def inputs_that_never_stop(config: Config) -> Inputs:
        inputs = load_inputs(config)
        inputs.encoder.stop_tokens = set()  # so that both sides generate the same number of tokens
        return inputs

    def stamp_the_start(run: Run) -> nullcontext[None]:
        devices.start_timing()
        stamps.append(now())
        return nullcontext()

    def record_and_stamp(run: Run, *arguments: Any) -> None:
        record(run, *arguments)
        lines.append(run.unlogged or {})
        stamps.append(now())
        trained.append(sum(weight.numel() for weight in run.policy.parameters() if weight.requires_grad))

    with (
        devices.process_group(),
        patch.object(train, "load_inputs", inputs_that_never_stop),
        patch.object(devices, "now", now),
        patch.multiple(Run, saving_when_stopped=stamp_the_start, record=record_and_stamp),
        patch.multiple(Run, _save=lambda run: None, export=lambda *_: None),
    ):
        Path(config.out_dir).mkdir()
        train.train(config)
    shutil.rmtree(config.out_dir)
    timed = lines[1:]  # without step 1, which has no reference pass
    phases = {
        name: fmean(line[f"{name}_seconds"] for line in timed)
        for name in devices.SAMPLING_PHASES + devices.UPDATE_PHASES
    }
    return {
        "seconds": median_gap(stamps[2:]),
        "peak_bytes": peak_bytes(),
        "startup_seconds": stamps[1] - stamps[0],
        "phases": phases,
        "outside_share": 1 - sum(phases[name] for name in IN_THE_MODEL) * len(timed) / (stamps[-1] - stamps[2]),
        "response_tokens": timed[-1]["response_tokens"],
        "mixed_groups": timed[-1]["mixed_groups"],
        "trained_parameters": trained[-1],
    }
