"""Which benchmarks to run, and on what data: from --bench and --data, or else from the judge's own run."""

from pathlib import Path
from typing import Any

from pj.config import BENCHMARKS
from pj.errors import UserError
from pj.evals import mllm_judge_data
from pj.judge import Judge

ON_CASES = ("perception", "audit")  # the others have public data of their own


def choose_data(benches: list[str] | None, data: list[str], judges: list[Judge]) -> dict[str, str | None]:
    """Each benchmark to run, with its data. None stands for a public benchmark's own."""
    run = next((judge.run for judge in reversed(judges) if judge.run), {})
    defaults = run.get("benchmarks", ["mllm-judge"])
    given = _assigned(data, benches, defaults)
    chosen = benches or list(given) or defaults
    if not chosen or given.keys() - set(chosen):
        raise UserError("give --bench with each benchmark to run, and each that --data names")
    return {b: given.get(b) or (_validation_data(run, judges[-1].name) if b in ON_CASES else None) for b in chosen}


def _assigned(data: list[str], benches: list[str] | None, defaults: list[str]) -> dict[str, str]:
    """BENCH=PATH says whose it is. A bare path goes to those that could read it, and only cases can be shared."""
    given = {bench: path for bench, _, path in (entry.partition("=") for entry in data) if bench in BENCHMARKS and path}
    for path in [entry for entry in data if entry.partition("=")[0] not in given]:
        takers = [bench for bench in benches or defaults if bench in ON_CASES] or benches or ["perception"]
        if "mllm-judge" in (benches or BENCHMARKS) and mllm_judge_data.is_at(path):
            takers = ["mllm-judge"]
        free = [bench for bench in takers if bench not in given]
        if not free or (len(free) > 1 and free[0] not in ON_CASES):
            raise UserError(f"--data {path}: say which benchmark it is for, as in --data {takers[0]}={path}")
        given |= dict.fromkeys(free, path)
    return given


def _validation_data(run: dict[str, Any], ckpt: str) -> str:
    if not run.get("val_data"):
        raise UserError(f"{ckpt} names no val_data to evaluate on: give --data")
    as_trained = Path(run["working_dir"], run["val_data"])  # a relative path starts where the training did
    return str(as_trained) if as_trained.exists() else run["val_data"]
