"""train.py's own loop, with a stopwatch at the end of each step."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import train
from pj.config import Config
from pj.runtime import devices
from pj.training.inputs import Inputs, load_inputs
from pj.training.run import Run
from tools.bench.measure import median_gap, now, peak_bytes
from tools.bench.workloads import Workload


def steps(workload: Workload, folder: Path) -> dict[str, Any]:
    stamps = []  # after each step. The first is left untimed, since it has no reference pass
    figures: dict[str, Any] = {}

    def inputs_that_never_stop(config: Config, keeps_val_data: bool) -> Inputs:
        inputs = load_inputs(config, keeps_val_data)
        inputs.encoder.stop_tokens = set()  # so that both sides generate the same number of tokens
        return inputs

    def stamp(run: Run) -> None:
        stamps.append(now())
        figures.update({name: run.history.lines[run.step][name] for name in ("response_tokens", "mixed_groups")})
        figures["trained_parameters"] = sum(weight.numel() for weight in run.optimizer.param_groups[0]["params"])

    with (
        devices.process_group(),
        patch("pj.training.run.load_inputs", inputs_that_never_stop),
        patch.multiple(Run, save_if_due=stamp, export=lambda *_: None),
    ):
        train.train(replace(workload.config(folder), out_dir=tempfile.mkdtemp(dir=folder)))
    return figures | {"seconds": median_gap(stamps), "peak_bytes": peak_bytes()}
