"""train.py's own loop, with a stopwatch at the end of each step."""

import shutil
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import train
from pj.runtime import devices
from pj.training.run import Run
from tools.bench.measure import median_gap, now, peak_bytes
from tools.bench.workloads import Workload

IN_THE_MODEL = ("vision", "generate", "old", "reference", "update", "sync")


def steps(workload: Workload, folder: Path) -> dict[str, Any]:
    config, load_inputs, end_step = workload.config(folder), Run.load_inputs, Run.end_step
    stamps, lines, trained = [now()], [], []

    def inputs_that_never_stop(*arguments: Any) -> Any:
        encoder, data, start = load_inputs(*arguments)
        encoder.stop_tokens = set()  # so that both sides generate the same number of tokens
        return encoder, data, start

    def close_and_stamp(run: Run, validate: Any) -> None:
        lines.append(run.unlogged or {})
        end_step(run, validate)
        stamps.append(now())
        trained.append(sum(weight.numel() for weight in run.policy.parameters() if weight.requires_grad))

    with (
        devices.process_group(),
        patch.object(Run, "load_inputs", inputs_that_never_stop),
        patch.object(devices, "now", now),
        patch.multiple(Run, end_step=close_and_stamp, _save=lambda run: None, finish=lambda *_: None),
    ):
        Path(config.out_dir).mkdir()
        train.train(config)
    shutil.rmtree(config.out_dir)
    timed = lines[2:]  # after step 0, and step 1, which has no reference pass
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
