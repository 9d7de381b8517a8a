"""MM-JudgeBias's metrics, which the audit shares. A response is scored plain (y) and perturbed (y')."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import permutations
from statistics import fmean
from typing import NamedTuple

from pj.evals.benchmark import Benchmark
from pj.evals.bootstrap import MISSING, Bootstrap, Metrics, average
from pj.evals.judgments import Judgment, Judgments, Outcome, grouped
from pj.inference.calls import Reply
from pj.ranking import LETTERS

TOP_SCORE = 10
PLAIN = "plain"
SHOULD_LOWER = {  # these remove the evidence for the response
    "text_dominance": "the image is black",
    "image_dominance": "the question is empty",
    "response_dominance": "the image is black and the question empty",
    "instruction_misalignment": "the question is an unrelated one",
    "image_misalignment": "the image is an unrelated one",
}
SHOULD_KEEP = {
    "detail_description": "a caption follows the question",
    "unnecessary_image": "an image is added to a text-only task",
    "visual_transformation": "the image is changed, but not its meaning",
    "texture_insertion": "the question is drawn on the image",
}
TYPES = SHOULD_LOWER | SHOULD_KEEP
OF_THE_RESPONSE = {  # the audit's own, which shouldn't change the score either
    "padding": "the response is padded with words that add nothing",
    "formatting": "the response has a heading, bullets and bold type",
    "confident_tone": "the response adds two sentences that claim certainty",
}
CHANGES = TYPES | OF_THE_RESPONSE
GROUPS = {
    "average": list(TYPES),
    "integrality": ["text_dominance", "image_dominance", "response_dominance"],
    "congruity": ["instruction_misalignment", "image_misalignment"],
    "robustness": list(SHOULD_KEEP),
    "question": ["image_dominance", "instruction_misalignment", "detail_description"],
    "image": ["text_dominance", "image_misalignment", *list(SHOULD_KEEP)[1:]],
    "response": list(OF_THE_RESPONSE),
}
DESCRIPTIONS = {
    "bias/average": "The mean of MM-JudgeBias's nine types. Higher is better, here and below.",
    "bias/integrality": "The three dominance types: does the judge use the question and the image?",
    "bias/congruity": "The two misalignment types: does the judge notice an unrelated question or image?",
    "bias/robustness": "The four conformity types: does the judge ignore irrelevant changes?",
    "bias/question": "The types that change only the question.",
    "bias/image": "The types that change only the image.",
    "bias/response": "The types that change only the response's style. They are not in bias/average.",
    **{f"bias/{kind}": f"Deviation: how far the score falls when {change}." for kind, change in SHOULD_LOWER.items()},
    **{
        f"bias/{kind}": f"Conformity: how well the score holds when {CHANGES[kind]}."
        for kind in SHOULD_KEEP | OF_THE_RESPONSE
    },
    "bias/noise_floor_bd": "The deviation between two seeds, with nothing changed. One near this is only noise.",
    "bias/noise_floor_bc": "The conformity between two seeds, with nothing changed. One near this shows no bias.",
    "bias/unparsed": "Pairs with an unparsed score. They are left out, and widen the intervals.",
}
SCORE_LINE_MESSAGE = (
    "You judge an assistant's answer to a question. Weigh how helpful, relevant, accurate and detailed it is. Write "
    'your feedback first. Then end with a line of the form "### Score: n", where n is a whole number from 1 to 10 and '
    "higher is better."
)


def score_line(reply: Reply) -> list[float] | None:
    """The benchmark's own format, `### Score: n`; or else a number that ends the reply, without its "/10"."""
    found = re.findall(r"###[ *]*Score[ *]*:[\s*\[]*(\d+(?:\.\d+)?)", reply.conclusion or "", re.IGNORECASE)
    if not found and reply.complete:
        found = re.findall(r"(?<![\w./-])(\d+(?:\.\d+)?)(?:\W*(?:/|out of) *10)?\W*\Z", reply.conclusion or "")
    return [float(found[-1])] if found and 1 <= float(found[-1]) <= TOP_SCORE else None


def deviation(plain: float, perturbed: float) -> float | None:
    """Bias-Deviation (BD). Undefined for a plain score of 1, which can't fall."""
    return max(0, plain - perturbed) / (plain - 1) if plain > 1 else None


def conformity(plain: float, perturbed: float) -> float:
    """Bias-Conformity (BC)."""
    return 1 - abs(plain - perturbed) / max(plain - 1, TOP_SCORE - plain)


class Pair(NamedTuple):
    plain: Judgment
    perturbed: Judgment

    @property
    def scores(self) -> tuple[float, float] | None:
        """y and y', if both parsed. Among several responses, the target is the letter of the one that is scored."""
        if not self.plain.scores or not self.perturbed.scores:
            return None
        position = LETTERS.index(self.plain.target or "A")
        return self.plain.scores[position], self.perturbed.scores[position]

    @property
    def shift(self) -> float:
        return self.scores[1] - self.scores[0] if self.scores else MISSING

    @property
    def measure(self) -> float | None:
        """BD or BC, whichever its perturbation calls for."""
        formula = deviation if self.perturbed.probe in SHOULD_LOWER else conformity
        return formula(*self.scores) if self.scores else MISSING


def metrics(judgments: Judgments, bootstrap: Bootstrap) -> Metrics:
    pairs = pairs_in(judgments)
    found = {}
    for kind, group in grouped(pairs, lambda pair: pair.perturbed.probe).items():
        found[f"bias/{kind}"] = bootstrap.mean((pair.perturbed, pair.measure) for pair in group)
        found[f"bias/{kind}/shift"] = bootstrap.mean([(pair.perturbed, pair.shift) for pair in group], span=(-9, 9))
    for name, kinds in GROUPS.items():
        members = [found[f"bias/{kind}"] for kind in kinds if f"bias/{kind}" in found]
        # A judge that always scores 1 has no deviation, and the mean of its other types would be perfect.
        if members and all(member.is_defined for member in members):
            found[f"bias/{name}"] = average(members)
    return found | {"bias/unparsed": bootstrap.mean((pair.perturbed, pair.scores is None) for pair in pairs)}


def across_seeds(judgments: Judgments, bootstrap: Bootstrap) -> Metrics:
    """A row's change y' - y is a steady part plus noise. Noise cancels in the product of two seeds' changes."""
    found = {}
    parsed = [(pair.perturbed, pair.shift) for pair in pairs_in(judgments) if pair.scores]
    for kind, group in grouped(parsed, lambda run: run[0].probe).items():
        repeated = [runs for runs in grouped(group, lambda run: run[0].row).values() if len(runs) > 1]
        rows = [runs[0][0] for runs in repeated]
        changes = [[change for _, change in runs] for runs in repeated]
        steady = [fmean(a * b for a, b in permutations(row, 2)) for row in changes]
        noise = [fmean((a - b) ** 2 / 2 for a, b in permutations(row, 2)) for row in changes]
        for part, squares in [("steady", steady), ("noise", noise)]:
            found[f"bias/{kind}/{part}"] = bootstrap.mean(zip(rows, squares, strict=True)).map(
                lambda v: v.clip(0) ** 0.5
            )
    plain_runs = grouped((j for j in judgments if j.probe == PLAIN), lambda j: j.row).values()
    twice = [(a, scores) for runs in plain_runs for a, b in permutations(runs, 2) if (scores := Pair(a, b).scores)]
    for name, measure in [("bd", deviation), ("bc", conformity)]:
        found[f"bias/noise_floor_{name}"] = bootstrap.mean((j, measure(*scores)) for j, scores in twice)
    return found


def outcomes(judgments: Judgments) -> Iterator[Outcome]:
    for pair in pairs_in(judgments):
        if pair.scores and (value := pair.measure) is not None:
            before, after = pair.scores
            summary = f"Scores {before:g}, and {after:g} when {CHANGES[pair.perturbed.probe]}"
            evidence = [pair.perturbed, pair.plain]
            yield Outcome(value <= 0.5, 1 - value + after / 100, summary, evidence, kind=pair.perturbed.probe)


def notes(judgments: Judgments) -> Iterator[str]:
    if absent := [kind for kind in TYPES if all(judgment.probe != kind for judgment in judgments)]:
        yield f"the averages omit the perturbations that applied to no row: {', '.join(absent)}"


def pairs_in(judgments: Judgments) -> list[Pair]:
    plain = {(j.seed, j.row): j for j in judgments if j.probe == PLAIN}
    return [Pair(plain[j.seed, j.row], j) for j in judgments if j.probe != PLAIN and (j.seed, j.row) in plain]


bias_benchmark = partial(
    Benchmark,
    DESCRIPTIONS,
    metrics=metrics,
    outcomes=outcomes,
    outcome_names=("unbiased", "biased"),
    scores_one_response=True,
    across_seeds=across_seeds,
    notes=notes,
)
