"""Choose the benchmarks to run and the data of each, from evaluate.py's flags and the judges' own runs."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from pj.config import BENCHMARKS
from pj.data.cells import as_list
from pj.data.columns import stored_columns
from pj.evals.benchmark import Data
from pj.evals.benchmarks import benchmark_named, mllm_judge
from pj.inference.judge import Judge
from pj.runtime.errors import UserError


def choose_data(flags: Namespace, judges: list[Judge]) -> dict[str, Data]:
    """Return each benchmark to run, with its data. The defaults are from the last judge that was trained here."""
    run = next((judge.run for judge in reversed(judges) if judge.run), {})
    defaults = run.get("benchmarks", ["mllm-judge"])
    paths = _paths_by_benchmark(flags.data or [], flags.bench, defaults)
    benches = flags.bench or list(paths) or defaults
    if not benches or not set(paths) <= set(benches) <= set(BENCHMARKS):
        raise UserError("give --bench with each benchmark to run, and each that --data names")
    common = Data(
        limit=flags.limit,
        restricted_images=flags.restricted_images,
        max_skipped=flags.max_skipped,
        in_pairs=any((flags.at_once or judge.at_once) == 2 for judge in judges),
        audit_size=max(_fewest_responses(judge, flags) for judge in judges),
    )

    def data_for(bench: str) -> Data:
        if bench in paths:
            return replace(common, sources=[paths[bench]], columns=flags.columns)
        if benchmark_named(bench).is_public:
            return common
        columns = flags.columns or stored_columns(run.get("columns"))
        if not run.get("val_data") or columns is None:  # evaluating a run never runs its code
            raise UserError(
                f"{judges[-1].name} has no val_data, or read it with a `columns` function: "
                "give --data, or that function's file as --columns FILE.py"
            )
        folder = Path(run["working_dir"])  # a relative path starts where the training did
        sources = [str(folder / name) if (folder / name).exists() else name for name in as_list(run["val_data"])]
        return replace(common, sources=sources, columns=columns)

    return {bench: data_for(bench) for bench in benches}


def _fewest_responses(judge: Judge, flags: Namespace) -> int:
    """Return the fewest responses per call that this judge can handle."""
    if flags.verdict_format == "score":
        return 1
    if flags.at_once:
        return flags.at_once
    if not flags.prompts:
        return judge.trained_size
    only_names_winner = isinstance(judge.prompts.pattern, str) and judge.verdict_format.names_winner(2)
    return 2 if only_names_winner else 1


def _paths_by_benchmark(data: list[str], benches: list[str] | None, defaults: list[str]) -> dict[str, str]:
    """Parse --data: BENCH=PATH, or a bare path for the benchmarks that can read it. Only cases can be shared."""
    paths = {bench: path for bench, _, path in (entry.partition("=") for entry in data) if bench in BENCHMARKS and path}
    take_cases = [bench for bench in benches or defaults if not benchmark_named(bench).is_public]
    for path in [entry for entry in data if entry.partition("=")[0] not in paths]:
        is_mllm_judge = "mllm-judge" in (benches or BENCHMARKS) and mllm_judge.is_at(path)
        readers = ["mllm-judge"] if is_mllm_judge else take_cases or benches or ["perception"]
        unassigned = [bench for bench in readers if bench not in paths]
        if not unassigned or (len(unassigned) > 1 and not take_cases):
            raise UserError(f"--data {path}: say which benchmark it is for, as in --data {readers[0]}={path}")
        paths |= dict.fromkeys(unassigned, path)
    return paths
