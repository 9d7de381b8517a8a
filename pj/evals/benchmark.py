"""Choose the benchmarks and their data, and run a judge on each: build the probes, sample, parse the scores."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from pj.case import Case
from pj.config import BENCHMARKS
from pj.data.cases import Skipped, require_usable
from pj.data.images import ImageSpool
from pj.data.layouts import SYNONYMS, Columns, Row, first
from pj.data.rows import as_list, read_cases, rows_and_cases
from pj.engines import Sampling
from pj.evals import audit, bias, mllm_judge, reward_benchmarks
from pj.evals.judgments import Judgment, Probe, failed_calls, left_out, stratified, usable
from pj.evals.results import SCORERS
from pj.inference.calls import PAPER_MAX_TOKENS, Call, Reply, judge_sampling
from pj.inference.judge import Judge
from pj.runtime.errors import UnusableRow, UserError
from pj.runtime.ranks import seed_for

CASE_BENCHES = ("perception", "audit", "preference", "compare")  # the others have public data of their own


@dataclass(frozen=True)
class Options:
    """evaluate.py's flags of these names. None takes the benchmark's own default."""

    limit: int | None
    seeds: list[int] | None
    temperature: float | None
    max_response_tokens: int | None
    max_pixels: int | None
    prompts: str | None
    stop_loops: bool
    verdict_format: str
    restricted_images: Path | None


class Data(NamedTuple):
    sources: list[str]  # empty for a public benchmark's own data
    columns: Columns


class Benchmark:
    """Loads its data on construction, so that data errors appear before any model starts."""

    def __init__(self, name: str, data: Data, options: Options, in_pairs: bool) -> None:
        self.name, self.options, self.in_pairs = name, options, in_pairs
        self.source = ", ".join(data.sources) or None  # only a run's val_data can be several
        self.cases: list[Case] = []
        self.probes: list[Probe] = []
        self.skipped: list[Skipped] = []
        self.skipped_by_group: Counter[str] = Counter()
        if name == "mllm-judge":
            self.probes, self.skipped = mllm_judge.probes(self.source, options.limit)
        elif name == "judgebias":
            self.probes, self.skipped = bias.judgebias_probes(self.source, options.limit, options.restricted_images)
        elif name == "audit":  # its probes depend on the judge
            self.cases, self.skipped = read_cases(data.sources, "judging", ImageSpool(), columns=data.columns)
        else:
            self._read_probes(data)
        self.skipped_by_group = self.skipped_by_group or Counter("" for _ in self.skipped)
        if name != "audit":
            require_usable(self.source or name, len(self.probes), self.skipped, "docs/evaluation.md")

    def _read_probes(self, data: Data) -> None:
        """Your own cases are read only as far as the limit. A public benchmark's are spread over its groups."""
        public, limit = reward_benchmarks.BENCHMARKS.get(self.name), self.options.limit
        sources, purpose = (data.sources or [public.dataset], "test") if public else (data.sources, "judging")
        by_case, number = [], 0
        for row, case in rows_and_cases(sources, purpose, ImageSpool(), False, data.columns):
            lowered = {str(key).lower(): value for key, value in row.items()}
            group = public.group(lowered) if public else _source_of(lowered, case)
            try:
                if isinstance(case, Skipped):
                    raise UnusableRow(case.reason)
                number += 1
                by_case.append(list(SCORERS[self.name].probes_of(case, number - 1, group, self.in_pairs)))
            except UnusableRow as reason:
                self.skipped.append(Skipped(case.where, str(reason)))
                self.skipped_by_group[group] += 1
            if number == limit and not public:
                break
        self.probes = [
            probe for own in stratified(by_case, lambda own: own[0].group, limit if public else None) for probe in own
        ]

    def ask(self, judge: Judge) -> list[Judgment]:
        probes = self.probes
        if self.name == "audit":
            probes, skipped = audit.probes(self.cases, self.options.limit, judge)
            self.skipped += skipped
        seeds, sampling = self._protocol(judge)
        requests = [(seed, probe) for seed in seeds for probe in probes]
        calls = [self._call(judge, probe, seed) for seed, probe in requests]
        replies = list(judge.ask(calls, sampling, f"{judge.name}, {self.name}"))

        common = {"bench": self.name, "judge": judge.name, "settings": self._settings(judge, sampling, replies)}
        judgments = [
            Judgment.of(probe, reply, seed=seed, scores=self._scores(judge, probe, reply), **common)
            for (seed, probe), reply in zip(requests, replies, strict=True)
        ]
        if not usable(judgments) and failed_calls(judgments):
            raise judge.server_error()
        reasons = [*left_out(judgments), *self.skipped]
        require_usable(self.source or self.name, len(usable(judgments)), reasons, "docs/evaluation.md")
        return judgments

    def _protocol(self, judge: Judge) -> tuple[list[int], Sampling]:
        """The seeds and the sampling: from the flags, or else the defaults (the paper's, for mllm-judge)."""
        options = self.options
        if self.name == "mllm-judge":
            seeds, temperature, max_tokens = options.seeds or mllm_judge.SEEDS, mllm_judge.TEMPERATURE, PAPER_MAX_TOKENS
        else:
            seeds, max_tokens = options.seeds or [0], judge.max_tokens
            temperature = 1.0 if len(set(seeds)) > 1 else 0.0
        temperature = temperature if options.temperature is None else options.temperature
        return list(dict.fromkeys(seeds)), judge_sampling(temperature, options.max_response_tokens or max_tokens)

    def _call(self, judge: Judge, probe: Probe, seed: int) -> Call:
        if self.name == "mllm-judge":  # the paper gives every row the same seed, and opens no thinking
            return judge.call(probe.case, seed, open_thinking=False)
        case = replace(probe.case, system=bias.SCORE_LINE_MESSAGE) if self._wants_score_line else probe.case
        return judge.call(case, seed_for(seed, probe.name, probe.row))  # so that the rows' noise is independent

    def _settings(self, judge: Judge, sampling: Sampling, replies: list[Reply]) -> dict[str, Any]:
        """The settings that decide whether these judgments are comparable with others."""
        settings: dict[str, Any] = {"temperature": sampling.temperature, "max_tokens": sampling.max_tokens}
        settings |= {name: getattr(self.options, name) for name in ("limit", "max_pixels", "prompts", "stop_loops")}
        if self.name in ("perception", "preference"):
            settings["in_pairs"] = self.in_pairs
        elif self.name in ("judgebias", "audit"):
            settings["verdict_format"] = self.options.verdict_format
        if judge.score_format:
            settings["score_format"] = [judge.score_format.patterns, list(judge.score_format.scale)]
        if self.skipped_by_group:  # here, so that saved judgments keep the count
            settings["skipped_rows"] = dict(self.skipped_by_group)
        return settings | {"refused": sorted({name for reply in replies for name in reply.refused})}

    @property
    def _wants_score_line(self) -> bool:
        return self.name in ("judgebias", "audit") and self.options.verdict_format == "score"

    def _scores(self, judge: Judge, probe: Probe, reply: Reply) -> Sequence[float] | None:
        if judge.score_format and probe.case.size:
            return [*map(judge.score_format.on_our_scale, judge.scores(reply, probe.case.size) or ())] or None
        if self.name == "mllm-judge":
            return mllm_judge.numbers_in(reply.text, probe.name, probe.target or "") or None
        if self._wants_score_line:
            return bias.score_line(reply)
        return reply.scores(probe.case.size) if probe.case.size else None


def _source_of(row: Row, case: Case | Skipped) -> str:
    return (case.source if isinstance(case, Case) else str(first(row, SYNONYMS["source"]) or "")) or ""


def choose_data(benches: list[str] | None, data: list[str], columns: Columns, judges: list[Judge]) -> dict[str, Data]:
    """Each benchmark to run, with its data."""
    run = next((judge.run for judge in reversed(judges) if judge.run), {})
    defaults = run.get("benchmarks", ["mllm-judge"])
    given = _assign_paths(data, benches, defaults)
    chosen = benches or list(given) or defaults
    if not chosen or given.keys() - set(chosen):
        raise UserError("give --bench with each benchmark to run, and each that --data names")

    def data_for(bench: str) -> Data:
        if bench in given or bench not in CASE_BENCHES:
            return Data(as_list(given.get(bench)), columns if bench in given else None)
        return Data(_validation_data(run, judges[-1].name), columns or run.get("columns"))

    return {bench: data_for(bench) for bench in chosen}


def _assign_paths(data: list[str], benches: list[str] | None, defaults: list[str]) -> dict[str, str]:
    """Parse --data: BENCH=PATH, or a bare path for the benchmarks that can read it. Only cases can be shared."""
    given = {bench: path for bench, _, path in (entry.partition("=") for entry in data) if bench in BENCHMARKS and path}
    for path in [entry for entry in data if entry.partition("=")[0] not in given]:
        readers = [bench for bench in benches or defaults if bench in CASE_BENCHES] or benches or ["perception"]
        if "mllm-judge" in (benches or BENCHMARKS) and mllm_judge.is_at(path):
            readers = ["mllm-judge"]
        unassigned = [bench for bench in readers if bench not in given]
        if not unassigned or (len(unassigned) > 1 and unassigned[0] not in CASE_BENCHES):
            raise UserError(f"--data {path}: say which benchmark it is for, as in --data {readers[0]}={path}")
        given |= dict.fromkeys(unassigned, path)
    return given


def _validation_data(run: dict[str, Any], ckpt: str) -> list[str]:
    if not run.get("val_data"):
        raise UserError(f"{ckpt} names no val_data to evaluate on: give --data")
    folder = Path(run["working_dir"])  # a relative path starts where the training did
    return [str(folder / name) if (folder / name).exists() else name for name in as_list(run["val_data"])]
