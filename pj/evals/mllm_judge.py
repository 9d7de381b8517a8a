"""MLLM-as-a-Judge, scored by the paper's rules. They are looser than ours, and give an unparsed verdict a value."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from pj.errors import UnusableRow
from pj.evals.bootstrap import Figure, Figures, Resampler, average
from pj.evals.judgments import Judgment, Outcome, grouped
from pj.reward import LETTERS, TIE
from pj.sampling import PAPER_MAX_TOKENS

TASKS = ("score", "pair", "batch")
IMAGE_SIDE, SEEDS, TEMPERATURE = 448, (0, 1, 2), 1.0
DATASETS, FEWEST_ROWS = 14, 1000  # a task with fewer is taken for a subset
MEANINGS = {
    "score/pearson": "Correlation with people's scores, over all rows pooled.",
    "pair/with_ties": "Agreement with people on the better of two, or a tie.",
    "pair/without_ties": "The same, without the rows that people call a tie.",
    "batch/distance": "Edit distance to people's ranking. Lower is better.",
    "score/pearson_macro": "The mean of the data sets' own figures. Never compare it with a pooled one.",
    "pair/with_ties_macro": "The mean of the data sets' own figures.",
    "pair/without_ties_macro": "The mean of the data sets' own figures.",
    "batch/distance_macro": "The mean of the data sets' own figures. Lower is better.",
    "score/unparsed": "No usable score. The protocol counts it as -1.",
    "pair/unparsed": "Fewer than two scores. The protocol counts it as a tie.",
    "batch/unparsed": "Too few scores. The protocol ranks those that there are.",
}
PAPER_COLUMNS = ("score/pearson", "pair/with_ties", "pair/without_ties", "batch/distance")
PAPER = {  # the figures in the paper's own table
    "Flex-Judge-VL-7B": (0.404, 0.514, 0.623, 0.517),
    "Perception-Judge, from Flex 7B": (0.466, 0.520, 0.645, 0.505),
    "Qwen3-VL-4B-Thinking": (0.419, 0.543, 0.663, 0.498),
    "Perception-Judge, from Qwen3-VL 4B": (0.457, 0.554, 0.691, 0.444),
}


def label_for(task: str, value: Any) -> str:
    """Labels such as 0, CBAB, or CABD for three responses are kept, since the paper keeps them."""
    label = "" if value is None else str(value).strip().upper()
    if not re.fullmatch({"score": r"\d(\.\d+)?", "pair": "[ABC]", "batch": "[A-Z]{3,10}"}[task], label):
        expected = {"score": "a score", "pair": "A, B or C", "batch": "a ranking of three or more letters"}[task]
        raise UnusableRow(f"its label is {value!r}, and the {task} task needs {expected}")
    return f"{float(label):g}" if task == "score" else label


def numbers_in(text: str, task: str, label: str) -> list[float]:
    """From the whole text, thinking included. As floats, since int() refuses a run of thousands of digits."""
    if task == "batch":
        answers = re.findall(r"<answer>(.*?)</answer>", text[: text.rfind("</answer>") + 9], re.DOTALL)
        digits = re.findall(r"\d+", " ".join(answers))[: len(label)]
    else:
        digits = re.findall(r"<answer>(\d+)</answer>", text)[: 1 if task == "score" else 2]
    return [min(float(run), 1e300) for run in digits]


def figures(judgments: Sequence[Judgment], resampler: Resampler) -> Figures:
    score, pair, batch = ([j for j in judgments if j.probe == task] for task in TASKS)

    def mean(value: Callable[[Judgment], float], rows: list[Judgment]) -> Figure:
        return resampler.mean((row, value(row)) for row in rows)

    def pearson(rows: list[Judgment]) -> Figure:
        return resampler.pearson(rows, [_predicted_score(j) for j in rows], [float(j.target or 0) for j in rows])

    found: Figures = {}
    metrics: list[tuple[str, list[Judgment], Callable[[list[Judgment]], Figure]]] = [
        ("score/pearson", score, pearson),
        ("pair/with_ties", pair, partial(mean, _names_the_winner)),
        ("pair/without_ties", [j for j in pair if j.target != TIE], partial(mean, _names_the_winner)),
        ("batch/distance", batch, partial(mean, _distance)),
    ]
    for name, rows, measure in metrics:
        if rows:
            each = {f"{name}/{dataset}": measure(own) for dataset, own in grouped(rows, lambda j: j.group).items()}
            found |= {name: measure(rows), f"{name}_macro": average(each.values()), **each}
    for task, rows in zip(TASKS, (score, pair, batch), strict=True):
        if rows:
            found[f"{task}/unparsed"] = mean(_is_unparsed, rows)
    return found


def outcomes(judgments: Sequence[Judgment]) -> Iterator[Outcome]:
    for j in judgments:
        numbers = j.scores or ()
        if j.probe == "score":
            verdict, loss = str(_predicted_score(j)), abs(_predicted_score(j) - float(j.target or 0)) / 4
        elif j.probe == "pair":  # the wider the gap between its two scores, the worse
            gap = min(max(numbers, default=0) - min(numbers, default=0), 9)
            verdict, loss = _predicted_winner(j), 0 if _names_the_winner(j) else 0.5 + gap / 18
        else:
            verdict, loss = _predicted_ranking(j), _distance(j)
        summary = f"People say {j.target}, and it {'gives no verdict' if _is_unparsed(j) else f'says {verdict}'}"
        yield Outcome(loss >= 0.5, 0 if _is_unparsed(j) else loss, summary, [j])


def notes(judgments: Sequence[Judgment]) -> Iterator[str]:
    if not published(judgments):
        yield "the paper's rows are left out: they need the whole benchmark, and the paper's image size and sampling"


def published(judgments: Sequence[Judgment]) -> dict[str, dict[str, float]]:
    """The paper's own figures, if these judgments were made as its were. Its own files record no settings."""
    settings = judgments[0].settings
    protocol: dict[str, Any] = {
        "temperature": TEMPERATURE,
        "max_tokens": PAPER_MAX_TOKENS,
        "limit": None,
        "refused": [],
    }
    is_same = all(settings.get(key, value) == value for key, value in protocol.items())
    is_scaled_down = settings.get("max_pixels") and settings["max_pixels"] < IMAGE_SIDE**2
    rows = min(map(len, grouped(judgments, lambda j: (j.probe, j.seed)).values()))
    if not is_same or is_scaled_down or rows < FEWEST_ROWS or len({j.group for j in judgments}) < DATASETS:
        return {}
    return {judge: dict(zip(PAPER_COLUMNS, row, strict=True)) for judge, row in PAPER.items()}


def _predicted_score(judgment: Judgment) -> int:
    """From our 1 to 10 onto people's 1 to 5."""
    numbers = judgment.scores or ()
    return math.ceil(numbers[0] / 2) if numbers and numbers[0] <= 10 else -1


def _predicted_winner(judgment: Judgment) -> str:
    numbers = judgment.scores or ()
    return TIE if len(set(numbers)) < 2 else "A" if numbers[0] > numbers[1] else "B"


def _predicted_ranking(judgment: Judgment) -> str:
    """Of two equal scores, the later letter comes first."""
    return "".join(letter for _, letter in sorted(zip(judgment.scores or (), LETTERS, strict=False), reverse=True))


def _names_the_winner(judgment: Judgment) -> bool:
    return _predicted_winner(judgment) == judgment.target


def _distance(judgment: Judgment) -> float:
    from rapidfuzz.distance import Levenshtein  # here, so that the other benchmarks run without it

    return Levenshtein.normalized_distance(_predicted_ranking(judgment), judgment.target or "")


def _is_unparsed(judgment: Judgment) -> bool:
    if judgment.probe == "score":
        return _predicted_score(judgment) == -1
    letters = len(judgment.target or "")
    wanted = 2 if judgment.probe == "pair" else min(letters, len(judgment.responses) or letters)
    return len(judgment.scores or ()) < wanted
