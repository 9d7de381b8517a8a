"""Put a benchmark to a judge: which data, which probes, and how the verdicts are sampled and read."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pj.cases import Case, read_cases, require_usable
from pj.errors import UserError
from pj.evals import audit, bias, judgebias, mllm_judge, mllm_judge_data, perception
from pj.evals.judgments import Judgment, Probe
from pj.evals.results import usable
from pj.evals.summary import failed_calls, left_out
from pj.images import Shelf
from pj.inference.calls import Reply
from pj.judge import Judge
from pj.sampling import PAPER_MAX_TOKENS, judging_at
from pj.seeds import seed_for


@dataclass(frozen=True)
class Options:
    """evaluate.py's flags of these names. None takes the benchmark's own default."""

    limit: int | None
    seeds: list[int] | None
    temperature: float | None
    max_response_tokens: int | None
    max_pixels: int | None
    prompts: str | None
    verdict_format: str
    restricted_images: Path | None


class Benchmark:
    """Reads its data at once, so that a mistake there shows before any model is started."""

    def __init__(self, name: str, source: str | None, options: Options, in_pairs: bool) -> None:
        self.name, self.source, self.options, self.in_pairs = name, source, options, in_pairs
        self.cases: list[Case] = []
        self.probes: list[Probe] = []
        if name == "mllm-judge":
            self.probes, self.skipped = mllm_judge_data.probes(source, options.limit)
        elif name == "judgebias":
            self.probes, self.skipped = judgebias.probes(source, options.limit, options.restricted_images)
        else:
            self.cases, self.skipped = read_cases(str(source), "validation", Shelf())
        if name == "perception":
            self.probes, unranked = perception.probes(self.cases[: options.limit], in_pairs)
            self.skipped += unranked
        if name != "audit":  # whose probes depend on the judge
            require_usable(source or name, len(self.probes), self.skipped, "docs/evaluation.md")

    def ask(self, judge: Judge) -> list[Judgment]:
        probes, options, is_papers = self.probes, self.options, self.name == "mllm-judge"
        if self.name == "audit":
            probes, skipped = audit.probes(self.cases, options.limit, judge)
            self.skipped += skipped
        seeds = list(dict.fromkeys(options.seeds or (mllm_judge.SEEDS if is_papers else [0])))
        temperature = float(is_papers or len(seeds) > 1) if options.temperature is None else options.temperature
        max_tokens = options.max_response_tokens or (PAPER_MAX_TOKENS if is_papers else judge.max_tokens)

        asked, calls = [(seed, probe) for seed in seeds for probe in probes], []
        for seed, probe in asked:
            case = replace(probe.case, system=bias.SCORE_LINE_MESSAGE) if self._wants_score_line else probe.case
            # The paper gives every row the same seed. Ours differ, so that the rows' noise is independent.
            own_seed = seed if is_papers else seed_for(seed, probe.name, probe.row)
            calls.append(judge.call(case, own_seed, open_thinking=not is_papers))
        replies = list(judge.ask(calls, judging_at(temperature, max_tokens), f"{judge.name}, {self.name}"))

        settings = {"temperature": temperature, "max_tokens": max_tokens, **self._settings(replies)}
        known = {"bench": self.name, "judge": judge.name, "settings": settings}
        judgments = [
            Judgment.of(probe, reply, seed=seed, scores=self._scores(probe, reply), **known)
            for (seed, probe), reply in zip(asked, replies, strict=True)
        ]
        if not usable(judgments) and (failed := failed_calls(judgments)):
            raise UserError(f"{judge.name}: the server failed {len(failed)} calls, which leaves nothing. {failed[0]}")
        reasons = [*left_out(judgments), *self.skipped]
        require_usable(self.source or self.name, len(usable(judgments)), reasons, "docs/evaluation.md")
        return judgments

    def _settings(self, replies: list[Reply]) -> dict[str, Any]:
        """What else a reader must know to compare these judgments with others."""
        settings = {name: getattr(self.options, name) for name in ("limit", "max_pixels", "prompts")}
        if self.name == "perception":
            settings["in_pairs"] = self.in_pairs
        elif self.name != "mllm-judge":
            settings["verdict_format"] = self.options.verdict_format
        return settings | {"refused": sorted({name for reply in replies for name in reply.refused})}

    @property
    def _wants_score_line(self) -> bool:
        return self.name in ("judgebias", "audit") and self.options.verdict_format == "score"

    def _scores(self, probe: Probe, reply: Reply) -> list[float] | list[int] | None:
        if self.name == "mllm-judge":
            return mllm_judge.numbers_in(reply.text, probe.name, probe.target or "") or None
        if self._wants_score_line:
            return bias.score_line(reply)
        return reply.scores(probe.case.size) if probe.case.size else None
