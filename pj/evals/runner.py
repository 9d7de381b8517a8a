"""Choose the benchmarks and their data, and ask a judge about each one's probes."""

import random
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from pj.config import BENCHMARKS
from pj.data.cells import as_list
from pj.data.columns import stored_columns
from pj.data.verdict_format import rescaled
from pj.evals import bias
from pj.evals.benchmark import Data
from pj.evals.benchmarks import benchmark_named, mllm_judge
from pj.evals.judgments import Judgment, Probe
from pj.evals.results import left_out, usable
from pj.inference.calls import PAPER_MAX_TOKENS, Reply, judge_sampling
from pj.inference.judge import Judge
from pj.inference.verdicts import read_scores
from pj.runtime.errors import UserError, require_few_skipped, require_usable
from pj.runtime.ranks import seed_for

SETTINGS = ("limit", "max_pixels", "prompts", "stop_loops", "vllm_args", "expected")  # flags that bear on the results
PAPER_SEEDS = (0, 1, 2)
TRIAL_VERDICTS = 20  # are asked for first, at random. If none of them parses, the other calls are not made
MIN_VERDICTS_FOR_TRIAL = 100  # a smaller benchmark is cheap enough to run whole


class NoVerdicts(UserError):
    """None of a judge's first verdicts on a benchmark has parsed."""


class Runner:
    """One benchmark on one source. It loads the data at once, so that a mistake shows before any model starts."""

    def __init__(self, name: str, data: Data, flags: Namespace) -> None:
        self.name = name
        self.benchmark = benchmark_named(name)
        self.data = data
        self.flags = flags
        self.uses_paper_protocol = bool(self.benchmark.papers_rule)
        self.has_score_line = self.benchmark.scores_one_response and flags.verdict_format == "score"
        self.seeds = list(dict.fromkeys(flags.seeds or (PAPER_SEEDS if self.uses_paper_protocol else [0])))
        self.probes, self.skipped = self.benchmark.load(data)
        self.unread_rows = len(self.skipped)
        require_usable(", ".join(data.sources) or name, len(self.probes), self.skipped)

    def most_calls(self) -> int:
        """Count one judge's calls, with a caption for each case where it may have to write one."""
        uncaptioned = {probe.row for probe in self.probes if probe.original.images and not probe.original.caption}
        return len(self.probes) * len(self.seeds) + (len(uncaptioned) if self.benchmark.prepare else 0)

    def refuse_own_labels(self, judge: Judge) -> None:
        verdicts = (probe.original.verdict for probe in self.probes if self.benchmark.uses_labels)
        if any(
            verdict and verdict.is_label and verdict.shown.get("fingerprint") == judge.fingerprint
            for verdict in verdicts
        ):
            raise UserError(
                f"{', '.join(self.data.sources)}: its unlabelled rows would test {judge.name} against its own "
                "verdicts. Label them in `row_ranking` or `rating`, or remove them"
            )

    def ask(self, judge: Judge) -> list[Judgment]:
        probes = self.probes
        if self.benchmark.prepare:
            probes, skipped = self.benchmark.prepare(judge, probes)
            self.skipped += skipped
        requests = [(seed, probe) for seed in self.seeds for probe in probes]
        verdicts = [request for request in requests if request[1].case.size]
        if len(verdicts) >= MIN_VERDICTS_FOR_TRIAL:  # their replies are saved, so they are not asked for again
            trial = self._judgments(judge, random.Random(0).sample(verdicts, TRIAL_VERDICTS))
            answered = [judgment for judgment in trial if not judgment.error]
            if len(answered) >= TRIAL_VERDICTS / 2 and not any(judgment.scores for judgment in answered):
                raise NoVerdicts(f"--bench {self.name} has stopped early, since {self.complaint(judge, answered)}")
        judgments = self._judgments(judge, requests)
        if not usable(judgments) and judge.failures:
            raise judge.server_error()
        require_usable(self.name, len(usable(judgments)), left_out(judgments) + self.skipped)
        unusable = left_out([j for j in judgments if not j.failed])  # such as for a missing image
        rows = len({j.where for j in judgments}) - len(unusable)
        require_few_skipped(", ".join(self.data.sources) or self.name, rows, unusable, self.data.max_skipped)
        return judgments

    def complaint(self, judge: Judge, unparsed: list[Judgment]) -> str:
        return judge.why_nothing_parsed(unparsed[0].text, "a last line `### Score: N`" * self.has_score_line)

    def _judgments(self, judge: Judge, requests: list[tuple[int, Probe]]) -> list[Judgment]:
        """The paper gives every row the same seed, and opens no thinking. Otherwise each row's noise is its own."""
        flags = self.flags
        temperature = flags.temperature
        if temperature is None:
            temperature = 1.0 if self.uses_paper_protocol or len(self.seeds) > 1 else 0.0
        max_tokens = flags.max_response_tokens or (PAPER_MAX_TOKENS if self.uses_paper_protocol else judge.max_tokens)
        system = bias.SCORE_LINE_MESSAGE if self.has_score_line else None
        calls = [
            judge.call(probe.case, seed, open_thinking=False)
            if self.uses_paper_protocol
            else judge.call(probe.case, seed_for(seed, probe.name, probe.row), system=system)
            for seed, probe in requests
        ]
        replies = list(judge.ask(calls, judge_sampling(temperature, max_tokens), f"{judge.name}, {self.name}"))

        settings = {name: getattr(flags, name) for name in SETTINGS}
        settings |= {"temperature": temperature, "max_tokens": max_tokens, "in_pairs": self.data.in_pairs}
        settings["verdict_format"] = "score" if self.has_score_line else "answer"
        settings["refused"] = sorted({name for reply in replies for name in reply.refused})
        settings["model_labels"] = any(p.original.verdict and p.original.verdict.is_label for p in self.probes)
        settings["data"] = list(dict.fromkeys(filter(None, (probe.original.split for probe in self.probes))))
        settings["skipped_rows"] = {"": self.unread_rows}
        settings["ratings"] = judge.ratings
        if judge.verdict_format.patterns:
            settings["score_format"] = [judge.verdict_format.patterns, list(judge.verdict_format.scale)]
        return [
            Judgment(self.name, judge.name, seed, settings=settings, **self._fields(judge, probe, reply))
            for (seed, probe), reply in zip(requests, replies, strict=True)
        ]

    def _fields(self, judge: Judge, probe: Probe, reply: Reply) -> dict[str, Any]:
        scores, confidence = self._scores(judge, probe, reply) if probe.case.size else (None, None)
        said = {"text": reply.text, "complete": reply.complete, "error": reply.error, "failed": reply.failed}
        return probe.fields() | said | {"scores": scores or None, "confidence": confidence}

    def _scores(self, judge: Judge, probe: Probe, reply: Reply) -> tuple[list[float] | None, float | None]:
        """Read the scores, from 1 to 10, and any confidence. A judge's own format replaces the benchmark's."""
        verdict_format = judge.verdict_format
        scores, distributions = read_scores(reply, probe.case.size, verdict_format)
        if verdict_format.patterns:
            scores = scores and [min(10, max(1, rescaled(score, verdict_format.scale, (1, 10)))) for score in scores]
        elif self.benchmark.papers_rule and not distributions:
            scores = self.benchmark.papers_rule(probe, reply)
        elif self.has_score_line:
            scores = bias.score_line(reply)
        return list(scores or ()), distributions.chance_of(distributions.means) if distributions else None


def choose_data(flags: Namespace, judges: list[Judge]) -> dict[str, Data]:
    """Return each benchmark to run, with its data."""
    run = next((judge.run for judge in reversed(judges) if judge.run), {})
    defaults = run.get("benchmarks", ["mllm-judge"])
    given = _assign_paths(flags.data or [], flags.bench, defaults)
    chosen = flags.bench or list(given) or defaults
    if not chosen or given.keys() - set(chosen) or set(chosen) - set(BENCHMARKS):
        raise UserError("give --bench with each benchmark to run, and each that --data names")
    has_other_format = flags.prompts or flags.verdict_format == "score"
    common = Data(
        limit=flags.limit,
        restricted_images=flags.restricted_images,
        max_skipped=flags.max_skipped,
        in_pairs=any(judge.at_once == 2 for judge in judges),
        trained_size=1 if has_other_format else max(judge.trained_size for judge in judges),
    )

    def data_for(bench: str) -> Data:
        sources, columns = ([given[bench]], flags.columns) if bench in given else ([], None)
        if not sources and not benchmark_named(bench).is_public:
            columns = flags.columns or stored_columns(run.get("columns"))
            if not run.get("val_data") or columns is None:  # evaluating a run never runs its code
                raise UserError(
                    f"{judges[-1].name} has no val_data, or read it with a `columns` function: "
                    "give --data, or that function's file as --columns FILE.py"
                )
            folder = Path(run["working_dir"])  # a relative path starts where the training did
            sources = [str(folder / name) if (folder / name).exists() else name for name in as_list(run["val_data"])]
        return replace(common, sources=sources, columns=columns)

    return {bench: data_for(bench) for bench in chosen}


def _assign_paths(data: list[str], benches: list[str] | None, defaults: list[str]) -> dict[str, str]:
    """Parse --data: BENCH=PATH, or a bare path for the benchmarks that can read it. Only cases can be shared."""
    given = {bench: path for bench, _, path in (entry.partition("=") for entry in data) if bench in BENCHMARKS and path}
    for path in [entry for entry in data if entry.partition("=")[0] not in given]:
        take_cases = [bench for bench in benches or defaults if not benchmark_named(bench).is_public]
        is_mllm_judge = "mllm-judge" in (benches or BENCHMARKS) and mllm_judge.is_at(path)
        readers = ["mllm-judge"] if is_mllm_judge else take_cases or benches or ["perception"]
        unassigned = [bench for bench in readers if bench not in given]
        if not unassigned or (len(unassigned) > 1 and not take_cases):
            raise UserError(f"--data {path}: say which benchmark it is for, as in --data {readers[0]}={path}")
        given |= dict.fromkeys(unassigned, path)
    return given
