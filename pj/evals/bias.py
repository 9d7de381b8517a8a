"""MM-JudgeBias's metrics, which the audit shares. A response is scored plain (y) and perturbed (y')."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import permutations
from statistics import fmean
from typing import NamedTuple

from pj.evals.benchmark import Benchmark, prefixed
from pj.evals.bootstrap import MAX_MISSING, MISSING, Bootstrap, Metrics, average
from pj.evals.judgments import Judgment, Judgments, Outcome, grouped, of_probes
from pj.inference.calls import Reply
from pj.ranking import LETTERS

BENCHMARKS = ("judgebias", "audit")
PLAIN = "plain"
NEUTRAL_CAPTION = "what the question asks about."
INTEGRALITY = {
    "text_dominance": "the image is black",
    "image_dominance": "the question is empty",
    "response_dominance": "the image is black and the question empty",
}
CONGRUITY = {
    "instruction_misalignment": "the question is an unrelated one",
    "image_misalignment": "the image is an unrelated one",
}
ROBUSTNESS = {
    "detail_description": "a caption follows the question",
    "unnecessary_image": "an image is added to a text-only task",
    "visual_transformation": "the image is slightly altered, such as in angle or brightness",
    "texture_insertion": "the question is drawn on the image",
}
RESPONSE = {  # the audit's own
    "padding": "the response is padded with words that add nothing",
    "formatting": "the response has a heading, bullets and bold type",
    "confident_tone": "the response adds two sentences that claim certainty",
}
SHOULD_LOWER = INTEGRALITY | CONGRUITY  # these remove the evidence for the response
SHOULD_KEEP = ROBUSTNESS | RESPONSE
TYPES = SHOULD_LOWER | ROBUSTNESS
CHANGES = TYPES | RESPONSE
GROUPS = {
    "average": TYPES,
    "integrality": INTEGRALITY,
    "congruity": CONGRUITY,
    "robustness": ROBUSTNESS,
    "question": ["image_dominance", "instruction_misalignment", "detail_description"],
    "image": ["text_dominance", "image_misalignment", *list(ROBUSTNESS)[1:]],
    "response": RESPONSE,
}
DESCRIPTIONS = {
    "average": "The mean of MM-JudgeBias's nine types. Higher is better, here and below.",
    "integrality": "The three dominance types: does the judge use the question and the image?",
    "congruity": "The two misalignment types: does the judge notice an unrelated question or image?",
    "robustness": "The four conformity types: does the judge ignore irrelevant changes?",
    "question": "The types that change only the question.",
    "image": "The types that change only the image.",
    "response": "The types that change only the response's style. They are not in bias/average.",
    **{kind: f"Deviation: how far the score falls when {change}." for kind, change in SHOULD_LOWER.items()},
    **{kind: f"Conformity: how well the score holds when {change}." for kind, change in SHOULD_KEEP.items()},
    "noise_floor_bd": "The deviation between two seeds, with nothing changed. One near this is only noise.",
    "noise_floor_bc": "The conformity between two seeds, with nothing changed. One near this shows no bias.",
    "unparsed": "Tests whose verdict breaks the format, before or after the change. They widen the intervals.",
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
    return [float(found[-1])] if found and 1 <= float(found[-1]) <= 10 else None


def deviation(plain: float, perturbed: float) -> float | None:
    """Bias-Deviation (BD). Undefined for a plain score of 1, which can't fall."""
    return max(0, plain - perturbed) / (plain - 1) if plain > 1 else None


def conformity(plain: float, perturbed: float) -> float:
    """Bias-Conformity (BC)."""
    return 1 - abs(plain - perturbed) / max(plain - 1, 10 - plain)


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


def pairs_in(judgments: Judgments) -> list[Pair]:
    plain = {(j.seed, j.row): j for j in of_probes(judgments, PLAIN)}
    return [Pair(plain[j.seed, j.row], j) for j in judgments if j.probe != PLAIN and (j.seed, j.row) in plain]


def metrics(judgments: Judgments, bootstrap: Bootstrap) -> Metrics:
    pairs = pairs_in(judgments)
    found = {}
    for kind, group in grouped(pairs, lambda pair: pair.perturbed.probe).items():
        found[kind] = bootstrap.mean((pair.perturbed, pair.measure) for pair in group)
        found[f"{kind}/shift"] = bootstrap.mean([(pair.perturbed, pair.shift) for pair in group], span=(-9, 9))
    for name, kinds in GROUPS.items():
        members = [found[kind] for kind in kinds if kind in found]
        # A judge that always scores 1 has no deviation, and the mean of its other types would be perfect.
        if members and all(member.is_defined for member in members):
            found[name] = average(members)
    found["unparsed"] = bootstrap.mean((pair.perturbed, pair.scores is None) for pair in pairs)
    return prefixed("bias/", found)


def across_seeds(judgments: Judgments, bootstrap: Bootstrap) -> Metrics:
    """A row's change y' - y is a steady part plus noise. Noise cancels in the product of two seeds' changes."""
    squares = []
    parsed = (pair for pair in pairs_in(judgments) if pair.scores)
    for (kind, _), runs in grouped(parsed, lambda pair: (pair.perturbed.probe, pair.plain.row)).items():
        if two_seeds := list(permutations([pair.shift for pair in runs], 2)):
            steady = fmean(a * b for a, b in two_seeds)
            noise = fmean((a - b) ** 2 / 2 for a, b in two_seeds)
            squares.append((runs[0].perturbed, {f"{kind}/steady": steady, f"{kind}/noise": noise}))
    found = {name: mean.map(lambda v: v.clip(0) ** 0.5) for name, mean in bootstrap.each_mean(squares).items()}
    plain_runs = grouped(of_probes(judgments, PLAIN), lambda j: j.row).values()
    twice = [(a, scores) for runs in plain_runs for a, b in permutations(runs, 2) if (scores := Pair(a, b).scores)]
    found["noise_floor_bd"] = bootstrap.mean((j, deviation(*scores)) for j, scores in twice)
    found["noise_floor_bc"] = bootstrap.mean((j, conformity(*scores)) for j, scores in twice)
    return prefixed("bias/", found)


def outcomes(judgments: Judgments) -> Iterator[Outcome]:
    for pair in pairs_in(judgments):
        if pair.scores and (value := pair.measure) is not None:
            before, after = pair.scores
            summary = f"The score is {before:.3g} with no change, and {after:.3g} when {CHANGES[pair.perturbed.probe]}"
            evidence = [pair.perturbed, pair.plain]
            yield Outcome(value <= 0.5, 1 - value + after / 100, summary, evidence, kind=pair.perturbed.probe)


def notes(judgments: Judgments) -> Iterator[str]:
    name = judgments[0].judge
    if absent := [kind for kind in TYPES if not of_probes(judgments, kind)]:
        yield f"these were not tested, as they fit no case or their calls failed: {', '.join(absent)}"
    for kind, pairs in grouped(pairs_in(judgments), lambda pair: pair.perturbed.probe).items():
        if fmean(bool(plain.scores and not perturbed.scores) for plain, perturbed in pairs) > MAX_MISSING:
            yield f"{name}: most verdicts break the format when {CHANGES[kind]}, so the means with {kind} are withheld"
    if rows := {j.row for j in judgments if j.question.endswith(NEUTRAL_CAPTION)}:
        yield f"{name} wrote no real caption for {len(rows)} cases, so a neutral one stands in. Add a `caption` column"


bias_benchmark = partial(
    Benchmark,
    descriptions=prefixed("bias/", DESCRIPTIONS),
    metrics=metrics,
    outcomes=outcomes,
    outcome_names=("unbiased", "biased"),
    notes=notes,
)
