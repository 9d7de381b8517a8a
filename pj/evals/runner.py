"""Choose the benchmarks and their data, and run a judge on each: build the probes, sample, parse the scores."""

import random
from collections import Counter
from pathlib import Path
from typing import Any

from pj.config import BENCHMARKS
from pj.data.cases import require_usable
from pj.data.columns import Columns, stored_columns
from pj.data.files import as_list
from pj.engines import Sampling
from pj.evals.benchmark import Data, Options
from pj.evals.benchmarks import benchmark_named
from pj.evals.judgments import Judgment, Probe, failed_calls, left_out
from pj.evals.results import usable
from pj.inference.calls import Reply, judge_sampling
from pj.inference.judge import Judge
from pj.runtime.errors import UserError

SETTINGS = (
    "limit",
    "max_pixels",
    "prompts",
    "stop_loops",
    "vllm_args",
)  # the options that bear on every benchmark's results
TRIAL_VERDICTS = 20  # are asked for first, at random. If none of them parses, the other calls are not made
MIN_VERDICTS_FOR_TRIAL = 100  # a smaller benchmark is cheap enough to run whole


class NoVerdicts(UserError):
    """None of a judge's first verdicts on a benchmark has parsed."""


class Runner:
    """Loads its data on construction, so that data errors appear before any model starts."""

    def __init__(self, name: str, data: Data, options: Options) -> None:
        self.name = name
        self.benchmark = benchmark_named(name)
        self.options = options
        self.source = data.name
        self.seeds = list(dict.fromkeys(options.seeds or self.benchmark.seeds))
        self.probes, self.skipped, groups = self.benchmark.load(data, options)
        self.skipped_by_group = Counter(groups or [""] * len(self.skipped))
        require_usable(self.source or name, len(self.probes), self.skipped, "docs/evaluation.md")

    def most_calls(self) -> int:
        """For one judge. Identical calls are made once, and those with a saved reply not at all."""
        return self.benchmark.most_calls(self.probes, len(self.seeds), self.options)

    def ask(self, judge: Judge) -> list[Judgment]:
        probes = self.probes
        if self.benchmark.prepare:
            probes, skipped, _ = self.benchmark.prepare(judge, probes, self.options)
            self.skipped += skipped
        sampling = self._sampling(judge, len(self.seeds))
        requests = [(seed, probe) for seed in self.seeds for probe in probes]
        replies = self._replies(judge, requests, sampling)

        common = {"bench": self.name, "judge": judge.name, "settings": self._settings(judge, sampling, replies)}
        judgments = [
            Judgment.of(probe, reply, seed=seed, **self._verdict(judge, probe, reply), **common)
            for (seed, probe), reply in zip(requests, replies, strict=True)
        ]
        if not usable(judgments) and failed_calls(judgments):
            raise judge.server_error()
        reasons = [*left_out(judgments), *self.skipped]
        require_usable(self.source or self.name, len(usable(judgments)), reasons, "docs/evaluation.md")
        return judgments

    def _replies(self, judge: Judge, requests: list[tuple[int, Probe]], sampling: Sampling) -> list[Reply]:
        """Try a few verdicts before the rest, so that a wrong format costs little."""

        counted: set[str] = set()

        def ask_for(indices: list[int], task: str) -> dict[int, Reply]:
            chosen = [requests[index] for index in indices]
            calls = [self.benchmark.call(judge, probe, seed, self.options) for seed, probe in chosen]
            return dict(zip(indices, judge.ask(calls, sampling, task, counted), strict=True))

        task = f"{judge.name}, {self.name}"
        verdicts = [index for index, (_, probe) in enumerate(requests) if probe.case.size]
        replies = {}
        if len(verdicts) >= MIN_VERDICTS_FOR_TRIAL:
            replies = ask_for(sorted(random.Random(0).sample(verdicts, TRIAL_VERDICTS)), f"{task}, first verdicts")
            self._require_a_verdict(judge, [(requests[index][1], reply) for index, reply in replies.items()])
        replies |= ask_for([index for index in range(len(requests)) if index not in replies], task)
        return [replies[index] for index in range(len(requests))]

    def _require_a_verdict(self, judge: Judge, trial: list[tuple[Probe, Reply]]) -> None:
        answered = [(probe, reply) for probe, reply in trial if not reply.error]
        if len(answered) < TRIAL_VERDICTS / 2 or any(self._verdict(judge, *pair)["scores"] for pair in answered):
            return
        _, example = answered[0]
        raise NoVerdicts(
            f"--bench {self.name} has stopped after its first {len(answered)} verdicts, since "
            + judge.format_complaint(example.text, expected_format(self.options.verdict_format))
        )

    def _sampling(self, judge: Judge, seeds: int) -> Sampling:
        """A flag comes first, then the benchmark's protocol, then the default."""
        temperatures = [self.options.temperature, self.benchmark.temperature, float(seeds > 1)]
        max_tokens = self.options.max_response_tokens or self.benchmark.max_tokens or judge.max_tokens
        return judge_sampling(next(value for value in temperatures if value is not None), max_tokens)

    def _settings(self, judge: Judge, sampling: Sampling, replies: list[Reply]) -> dict[str, Any]:
        """The settings that decide whether these judgments are comparable with others."""
        settings: dict[str, Any] = {"temperature": sampling.temperature, "max_tokens": sampling.max_tokens}
        settings |= {name: getattr(self.options, name) for name in (*SETTINGS, *self.benchmark.settings)}
        if judge.verdict_format.patterns:
            settings["score_format"] = [judge.verdict_format.patterns, list(judge.verdict_format.scale)]
        if any(probe.original.verdict and probe.original.verdict.is_label for probe in self.probes):
            settings["model_labels"] = True
        if judge.expected:
            settings["expected"] = True
        if self.skipped_by_group:  # here, so that saved judgments keep the count
            settings["skipped_rows"] = dict(self.skipped_by_group)
        return settings | {"refused": sorted({name for reply in replies for name in reply.refused})}

    def _verdict(self, judge: Judge, probe: Probe, reply: Reply) -> dict[str, Any]:
        """Its scores, from 1 to 10, and any confidence. A judge's own format takes the place of the benchmark's."""
        verdict_format = judge.verdict_format
        size = probe.case.size
        belief = reply.belief(size, verdict_format) if size else None
        if not belief and not verdict_format.patterns:
            return {"scores": self.benchmark.scores(probe, reply, self.options)}
        scores = belief.means if belief else reply.scores(size, verdict_format) if size else None
        worst, best = verdict_format.scale
        return {
            "scores": scores and [min(10, max(1, 1 + 9 * (score - worst) / (best - worst))) for score in scores],
            "confidence": belief.chance_of(belief.means) if belief else None,
        }


def expected_format(verdict_format: str) -> str | None:
    """Describe what --verdict_format asks for. None stands for the judge's own format."""
    return "a last line `### Score: N`" if verdict_format == "score" else None


def choose_data(benches: list[str] | None, data: list[str], columns: Columns, judges: list[Judge]) -> dict[str, Data]:
    """Each benchmark to run, with its data."""
    run = next((judge.run for judge in reversed(judges) if judge.run), {})
    defaults = run.get("benchmarks", ["mllm-judge"])
    given = _assign_paths(data, benches, defaults)
    chosen = benches or list(given) or defaults
    if not chosen or given.keys() - set(chosen) or set(chosen) - set(BENCHMARKS):
        raise UserError("give --bench with each benchmark to run, and each that --data names")

    def data_for(bench: str) -> Data:
        if bench in given:
            return Data([given[bench]], columns)
        if benchmark_named(bench).is_public:
            return Data([])
        stored = stored_columns(run.get("columns"))
        if not columns and stored is None:
            raise UserError(  # since evaluating a run never runs its code
                f"{judges[-1].name} read its val_data with a `columns` function: give its file as --columns FILE.py"
            )
        return Data(_validation_data(run, judges[-1].name), columns or stored)

    return {bench: data_for(bench) for bench in chosen}


def _assign_paths(data: list[str], benches: list[str] | None, defaults: list[str]) -> dict[str, str]:
    """Parse --data: BENCH=PATH, or a bare path for the benchmarks that can read it. Only cases can be shared."""
    given = {bench: path for bench, _, path in (entry.partition("=") for entry in data) if bench in BENCHMARKS and path}
    for path in [entry for entry in data if entry.partition("=")[0] not in given]:
        owners = [bench for bench in benches or BENCHMARKS if benchmark_named(bench).is_at(path)][:1]
        take_cases = [bench for bench in benches or defaults if not benchmark_named(bench).is_public]
        readers = owners or take_cases or benches or ["perception"]
        unassigned = [bench for bench in readers if bench not in given]
        if not unassigned or (len(unassigned) > 1 and not take_cases):
            raise UserError(f"--data {path}: say which benchmark it is for, as in --data {readers[0]}={path}")
        given |= dict.fromkeys(unassigned, path)
    return given


def _validation_data(run: dict[str, Any], ckpt: str) -> list[str]:
    if not run.get("val_data"):
        raise UserError(f"{ckpt} names no val_data to evaluate on: give --data")
    folder = Path(run["working_dir"])  # a relative path starts where the training did
    return [str(folder / name) if (folder / name).exists() else name for name in as_list(run["val_data"])]
