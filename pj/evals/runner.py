"""Ask a judge about one benchmark's probes, and read its replies."""

import random
from argparse import Namespace
from dataclasses import replace
from itertools import islice
from typing import Any

from pj.evals import bias
from pj.evals.benchmark import Data
from pj.evals.benchmarks import benchmark_named
from pj.evals.judgments import Judgment, Probe, merge_single_scores, out_of_ten, skipped_rows, usable
from pj.inference.calls import PAPER_MAX_TOKENS, Reply, judge_sampling
from pj.inference.judge import Judge
from pj.inference.verdicts import read_scores
from pj.ranking import LETTERS
from pj.runtime.errors import Skipped, UserError, require_usable
from pj.runtime.ranks import seed_for

SETTINGS = ("limit", "max_pixels", "prompts", "stop_loops", "vllm_args", "expected")  # flags that bear on the results
TRIAL_VERDICTS = 20  # are asked for first, at random. If none of them parses, the other calls are not made
MIN_VERDICTS_FOR_TRIAL = 100  # a smaller benchmark is cheap enough to run whole


class Runner:
    """One benchmark on its data. The data is loaded at once, so that a mistake shows before any model starts."""

    def __init__(self, bench: str, data: Data, flags: Namespace) -> None:
        self.bench = bench
        self.data = data
        self.flags = flags
        self.benchmark = benchmark_named(bench)
        self.uses_papers_protocol = bool(self.benchmark.papers_rule)  # of our benchmarks, only mllm-judge does
        self.has_score_line = bench in bias.BENCHMARKS and flags.verdict_format == "score"
        self.seeds = list(dict.fromkeys(flags.seeds or ([0, 1, 2] if self.uses_papers_protocol else [0])))
        self.probes, self.skipped = self.benchmark.load(data)
        require_usable(", ".join(data.sources) or bench, len(self.probes), self.skipped)
        self.complaints: dict[Judge, str] = {}  # about each judge none of whose verdicts has parsed

        cases = [probe.original for probe in self.probes]
        self.model_labels = [case.verdict for case in cases if case.verdict and case.verdict.is_label]
        is_sampled = self.uses_papers_protocol or len(self.seeds) > 1
        self.settings: dict[str, Any] = {name: getattr(flags, name) for name in SETTINGS} | {
            "temperature": float(is_sampled) if flags.temperature is None else flags.temperature,
            "in_pairs": data.in_pairs,
            "verdict_format": "score" if self.has_score_line else "answer",
            "model_labels": bool(self.model_labels),
            "data": list(dict.fromkeys(case.split for case in cases if case.split)),
            "skipped_rows": {"": len(self.skipped)},
        }

    def most_calls(self, judge: Judge) -> int:
        """Count the judge's calls, with those for the captions that it has to write."""
        uncaptioned = {probe.row for probe in self.probes if probe.original.images and not probe.original.caption}
        parts = sum(len(self._parts(judge, probe)) for probe in self.probes)
        return parts * len(self.seeds) + (len(uncaptioned) if self.benchmark.prepare else 0)

    def refuse_own_labels(self, judge: Judge) -> None:
        labellers = [verdict.shown.get("fingerprint") for verdict in self.model_labels]
        if self.bench in ("perception", "preference") and judge.fingerprint in labellers:
            raise UserError(
                f"{', '.join(self.data.sources)}: its unlabelled rows would test {judge.name} against its own "
                "verdicts. Label them in `row_ranking` or `rating`, or remove them"
            )

    def ask(self, judge: Judge) -> list[Judgment]:
        """Return a judgment for each probe and seed, or none if the judge fails its trial."""
        probes = self.benchmark.prepare(judge, self.probes) if self.benchmark.prepare else self.probes
        requests = [(seed, probe) for seed in self.seeds for probe in probes]
        verdicts = [(seed, probe) for seed, probe in requests if probe.case.size]
        if len(verdicts) >= MIN_VERDICTS_FOR_TRIAL and not self._passes_trial(judge, verdicts):
            self.skipped.append(Skipped(f"{judge.name}, all of {self.bench}", "its first verdicts all failed"))
            return []

        judgments = self._judgments(judge, requests)
        answered = usable(judgments)
        if not answered and judge.failures:
            raise judge.server_error()
        skipped = skipped_rows(judgments)
        require_usable(self.bench, len(answered), skipped)
        self.data.require_few_skipped(len({j.where for j in judgments}) - len(skipped), skipped)
        if not any(judgment.scores for judgment in judgments):
            self._complain(judge, answered[0])
        return judgments

    def _passes_trial(self, judge: Judge, verdicts: list[tuple[int, Probe]]) -> bool:
        """Ask for a few verdicts, and see whether any parses. The replies are saved, so this costs no further call."""
        earlier_failures = judge.failures.copy()
        trial = self._judgments(judge, random.Random(0).sample(verdicts, TRIAL_VERDICTS))
        answered = [judgment for judgment in trial if not judgment.error]
        failed = [judgment for judgment in trial if judgment.failed]
        if len(answered + failed) < TRIAL_VERDICTS / 2 or any(judgment.scores for judgment in answered):
            judge.failures = earlier_failures  # the trial's failed calls are about to be made again
            return True
        if len(failed) > len(answered):
            self.complaints[judge] = str(judge.server_error())
        else:
            self._complain(judge, answered[0])
        return False

    def _complain(self, judge: Judge, unparsed: Judgment) -> None:
        expected = "a last line `### Score: N`" if self.has_score_line else ""
        reason = judge.why_nothing_parsed(unparsed.text, len(unparsed.responses), expected)
        self.complaints[judge] = f"--bench {self.bench}: {reason}"

    def _parts(self, judge: Judge, probe: Probe) -> list[Probe]:
        """A judge that only rates single responses is asked about each alone. Any other is shown the whole probe."""
        case = probe.case
        if (self.flags.at_once or judge.at_once) > 1 or case.size < 2 or not case.can_move or self.uses_papers_protocol:
            return [probe]
        if self.bench == "audit":  # only the target's score counts. The others are there for another judge
            return [replace(probe, case=case.select([LETTERS.index(str(probe.target))]), target=None)]
        # A probe's name seeds its call. So a response is sampled once, whatever order or pair it stands in.
        return [replace(probe, name=text, case=case.select([i])) for i, text in enumerate(case.responses)]

    def _judgments(self, judge: Judge, requests: list[tuple[int, Probe]]) -> list[Judgment]:
        split = [(seed, probe, self._parts(judge, probe)) for seed, probe in requests]
        judgments = iter(self._call(judge, [(seed, part) for seed, _, parts in split for part in parts]))
        return [merge_single_scores(probe, list(islice(judgments, len(parts)))) for _, probe, parts in split]

    def _call(self, judge: Judge, requests: list[tuple[int, Probe]]) -> list[Judgment]:
        if self.uses_papers_protocol:  # the paper gives every row the same seed, and opens no thinking
            max_tokens = self.flags.max_response_tokens or PAPER_MAX_TOKENS
            calls = [judge.call(probe.case, seed, open_thinking=False) for seed, probe in requests]
        else:
            max_tokens = judge.max_tokens
            system = bias.SCORE_LINE_MESSAGE if self.has_score_line else None
            calls = [judge.call(p.case, seed_for(seed, p.name, p.row), system=system) for seed, p in requests]
        sampling = judge_sampling(self.settings["temperature"], max_tokens)
        replies = list(judge.ask(calls, sampling, f"{judge.name}, {self.bench}"))

        refused = sorted({name for reply in replies for name in reply.refused})
        settings = self.settings | {"max_tokens": max_tokens, "refused": refused, "ratings": judge.ratings}
        if judge.verdict_format.patterns:
            settings["score_format"] = [judge.verdict_format.patterns, list(judge.verdict_format.scale)]
        judgments = []
        for (seed, probe), reply in zip(requests, replies, strict=True):
            judgment = probe.judgment(self.bench, judge.name, seed, reply.text, settings)
            if probe.case.size:
                judgment.scores, judgment.confidence = self._scores(judge, probe, reply)
            judgments.append(replace(judgment, complete=reply.complete, error=reply.error, failed=reply.failed))
        return judgments

    def _scores(self, judge: Judge, probe: Probe, reply: Reply) -> tuple[list[float] | None, float | None]:
        """Read the scores, from 1 to 10, and any confidence. A judge's own format replaces the benchmark's."""
        scores, distributions = read_scores(reply, probe.case.size, judge.verdict_format)
        if judge.verdict_format.patterns:
            scores = out_of_ten(scores or (), judge.verdict_format.scale)
        elif self.benchmark.papers_rule and not distributions:
            scores = self.benchmark.papers_rule(probe, reply.text)
        elif self.has_score_line:
            scores = bias.score_line(reply)
        return list(scores or ()) or None, distributions.chance_of(distributions.means) if distributions else None
