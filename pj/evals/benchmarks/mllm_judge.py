"""MLLM-as-a-Judge (Chen et al., 2024): its loader, and the paper's scoring rules.

These rules parse more leniently than pj/reward.py, and assign a value to an unparsed verdict.
"""

import math
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from pj.data.files import as_object, read_rows
from pj.data.rows import RowReader
from pj.data.verdict_format import in_our_tags
from pj.evals.benchmark import Benchmark, Data, Loaded, Published
from pj.evals.bootstrap import Bootstrap, Metrics, average
from pj.evals.judgments import Judgment, Judgments, Outcome, Probe, choices_in, grouped, of_probes
from pj.images import edited
from pj.inference.calls import PAPER_MAX_TOKENS
from pj.ranking import LETTERS, TIE, winner_of
from pj.runtime import ranks
from pj.runtime.errors import Skipped, UnusableRow, UserError

REPOSITORY = "https://github.com/Dongping-Chen/MLLM-Judge"
TASKS = ("score", "pair", "batch")
IMAGE_SIDE = 448
PROTOCOL = {"temperature": 1, "max_tokens": PAPER_MAX_TOKENS}
DEPARTURES = ("limit", "stop_loops", "expected", "refused")
DATASETS = 14
MIN_ROWS = 1000  # a run with fewer in a task is on a subset
DESCRIPTIONS = {
    "score/pearson": "Correlation with human scores, over all rows pooled.",
    "pair/with_ties": "Agreement with human labels on the better of two, or a tie.",
    "pair/without_ties": "The same, without the rows labelled as ties.",
    "batch/distance": "Edit distance to the human ranking. Lower is better.",
    "score/pearson_macro": "Macro average over the data sets. Not comparable with the pooled correlation.",
    "pair/with_ties_macro": "Macro average over the data sets.",
    "pair/without_ties_macro": "Macro average over the data sets.",
    "batch/distance_macro": "Macro average over the data sets. Lower is better.",
    "score/unparsed": "No usable score. The protocol counts it as -1.",
    "pair/unparsed": "Fewer than two scores. The protocol counts it as a tie.",
    "batch/unparsed": "Too few scores. The protocol ranks the scores that are present.",
}
PAPER_COLUMNS = ("score/pearson", "pair/with_ties", "pair/without_ties", "batch/distance")
PAPER = {  # from the paper's results table
    "Flex-Judge-VL-7B": (0.404, 0.514, 0.623, 0.517),
    "Perception-Judge, from Flex 7B": (0.466, 0.520, 0.645, 0.505),
    "Qwen3-VL-4B-Thinking": (0.419, 0.543, 0.663, 0.498),
    "Perception-Judge, from Qwen3-VL 4B": (0.457, 0.554, 0.691, 0.444),
}


def load(data: Data) -> Loaded:
    """The limit is for each task."""
    root = Path(data.sources[0]).expanduser() if data.sources else ranks.once_per_node(_fetch)
    files = _files(root)
    if not files:
        raise UserError(f"{root}: found no score.jsonl, pair.jsonl or batch.jsonl. Give a clone of {REPOSITORY}")
    by_task: dict[str, list[Probe]] = {task: [] for task in TASKS}
    skipped = []
    for path in files:
        candidates = [folder / "image" for folder in path.absolute().parents[:3]]
        images = next(filter(Path.is_dir, candidates), path.parent)
        for number, (where, row) in enumerate(read_rows(path)):
            try:
                probe = _probe(row, number, images, where)
                by_task[probe.name].append(probe)
            except UnusableRow as reason:
                skipped.append(Skipped(where, str(reason)))
    return [probe for task in TASKS for probe in data.limited(by_task[task])], skipped


def is_at(source: str) -> bool:
    """Whether `source` holds this benchmark rather than cases."""
    first_rows = [next(read_rows(path), ("", None))[1] for path in _files(Path(source).expanduser())]
    return any(isinstance(row, dict) and "instruction" in row and "question" not in row for row in first_rows)


def label_for(task: str, value: Any) -> str:
    """Labels such as 0, CBAB, or CABD for three responses are kept, since the paper keeps them."""
    label = "" if value is None else str(value).strip().upper()
    if not re.fullmatch({"score": r"\d(\.\d+)?", "pair": "[ABC]", "batch": "[A-Z]{3,10}"}[task], label):
        expected = {"score": "a score", "pair": "A, B or C", "batch": "a ranking of three or more letters"}[task]
        raise UnusableRow(f"its label is {value!r}, and the {task} task needs {expected}")
    return f"{float(label):g}" if task == "score" else label


def numbers_in(text: str, task: str, label: str) -> list[float]:
    """The scores in the whole text, thinking included. Floats, since int() refuses a run of thousands of digits."""
    text = in_our_tags(text)
    if task == "batch":
        answers = re.findall(r"<answer>(.*?)</answer>", text[: text.rfind("</answer>") + 9], re.DOTALL)
        digits = re.findall(r"\d+", " ".join(answers))[: len(label)]
    else:
        digits = re.findall(r"<answer>(\d+)</answer>", text)[: 1 if task == "score" else 2]
    return [min(float(run), 1e300) for run in digits]


def metrics(judgments: Judgments, bootstrap: Bootstrap) -> Metrics:
    def measure(part: Judgments) -> Metrics:
        found = {}
        if scored := of_probes(part, "score"):
            labels = [float(j.target or 0) for j in scored]
            found["score/pearson"] = bootstrap.pearson(scored, list(map(_predicted_score, scored)), labels)
        found |= bootstrap.each_mean(
            (j, {"pair/with_ties": _is_right(j), "pair/without_ties": None if j.target == TIE else _is_right(j)})
            for j in of_probes(part, "pair")
        )
        return found | bootstrap.each_mean((j, {"batch/distance": _distance(j)}) for j in of_probes(part, "batch"))

    parts = [(part[0].group, measure(part)) for part in grouped(judgments, lambda j: (j.probe, j.group)).values()]
    found: Metrics = {}
    for name, pooled in measure(judgments).items():
        each = {f"{name}/{dataset}": part[name] for dataset, part in parts if name in part}
        found |= {name: pooled, f"{name}_macro": average(each.values()), **each}
    return found | bootstrap.each_mean((j, {f"{j.probe}/unparsed": _is_unparsed(j)}) for j in judgments)


def outcomes(judgments: Judgments) -> Iterator[Outcome]:
    for j in judgments:
        if j.probe == "score":
            verdict, loss = f"{_predicted_score(j):.3g}", abs(_predicted_score(j) - float(j.target or 0)) / 4
        elif j.probe == "pair":  # the wider the gap between its two scores, the worse
            verdict, loss = _predicted_winner(j), 0 if _is_right(j) else 0.5 + min(j.spread, 9) / 18
        else:
            verdict, loss = _predicted_ranking(j), _distance(j)
        summary = f"Human label: {j.target}. Judge: {'no verdict' if _is_unparsed(j) else verdict}"
        yield Outcome(loss >= 0.5, 0 if _is_unparsed(j) else loss, summary, [j], kind=j.probe)


def notes(judgments: Judgments) -> Iterator[str]:
    if not published(judgments):
        yield "the paper's results are omitted: they need the full benchmark, and the paper's image size and sampling"


def published(judgments: Judgments) -> Published:
    """The paper's results, if these judgments followed its protocol. The paper's result files record no settings."""
    settings = judgments[0].settings
    is_same = all(settings.get(key, value) == value for key, value in PROTOCOL.items())
    is_same = is_same and not any(map(settings.get, DEPARTURES))
    is_scaled_down = settings.get("max_pixels") and settings["max_pixels"] < IMAGE_SIDE**2
    rows = min(map(len, grouped(judgments, lambda j: (j.probe, j.seed)).values()))
    is_lite = any("_lite.jsonl" in j.where for j in judgments)
    if not is_same or is_scaled_down or is_lite or rows < MIN_ROWS or len({j.group for j in judgments}) < DATASETS:
        return {}
    return {judge: dict(zip(PAPER_COLUMNS, row, strict=True)) for judge, row in PAPER.items()}


def _fetch() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "perception-judge")
    clone = cache / "MLLM-Judge"
    if clone.exists():
        return clone
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:  # so that an interrupted clone is never used
            command = ["git", "clone", "--depth", "1", "--", REPOSITORY, f"{scratch}/clone"]
            subprocess.run(command, check=True, env=os.environ | {"GIT_TERMINAL_PROMPT": "0"})
            if not clone.exists():  # another node may share this disk
                os.rename(f"{scratch}/clone", clone)
    except (OSError, subprocess.CalledProcessError) as error:
        raise UserError(f"{REPOSITORY} could not be fetched ({error}). Check git, or give a copy with --data") from None
    return clone


def _files(root: Path) -> list[Path]:
    if root.is_file():
        return [root]
    for folder in (root / "Dataset/Benchmark", root / "Benchmark", root):
        for ending in (".jsonl", "_lite.jsonl"):
            if files := [path for task in TASKS if (path := folder / f"{task}{ending}").is_file()]:
                return files
    return []


def _probe(row: Any, number: int, images: Path, where: str) -> Probe:
    row = {key.lower(): value for key, value in as_object(row).items()}
    if isinstance(row.get("answers"), list):
        task, answers = "batch", row["answers"]
    elif "answer1" in row:
        task, answers = "pair", [row["answer1"], row.get("answer2")]
    else:
        task, answers = "score", [row]
    responses = [answer.get("answer") if isinstance(answer, dict) else answer for answer in answers]
    if task == "batch" and responses and isinstance(responses[-1], str):
        responses[-1] = responses[-1].rstrip()  # as the paper's prompt has it
    for key in ("instruction", "image_path", "original_dataset"):
        if not isinstance(row.get(key), str):
            raise UnusableRow(f"`{key}` is missing, or is not text")
    labels = [row[key] for key in ("human_str", "human", "human_answer") if row.get(key) not in (None, "")]
    label = label_for(task, labels[0] if labels else None)
    image = row["image_path"].removeprefix("image/")
    ours = {"id": row.get("id"), "question": row["instruction"], "responses": responses, "images": [image]}
    case = RowReader().case(ours, number, images, where)
    shown = case.with_images(edited(image, square, IMAGE_SIDE) for image in case.images)
    return Probe(task, number, shown, case, label, row["original_dataset"])


def square(image: Image.Image, side: int) -> Image.Image:
    return image.resize((side, side), Image.Resampling.BICUBIC)


def _predicted_score(judgment: Judgment) -> float:
    """Map the judge's 1 to 10 onto the human scale of 1 to 5. An expected score isn't rounded."""
    numbers = judgment.scores or ()
    if numbers and judgment.confidence is not None:
        return numbers[0] / 2 + 0.25  # the paper's ceil() below adds a quarter on average
    return math.ceil(numbers[0] / 2) if numbers and numbers[0] <= 10 else -1


def _predicted_winner(judgment: Judgment) -> str:
    numbers = judgment.scores or ()
    return (winner_of(numbers) if len(numbers) > 1 else None) or TIE


def _predicted_ranking(judgment: Judgment) -> str:
    """Of two equal scores, the later letter comes first."""
    return "".join(letter for _, letter in sorted(zip(judgment.scores or (), LETTERS, strict=False), reverse=True))


def _is_right(judgment: Judgment) -> bool:
    return _predicted_winner(judgment) == judgment.target


def _distance(judgment: Judgment) -> float:
    import Levenshtein  # here, so that the other benchmarks run without it

    predicted, label = _predicted_ranking(judgment), judgment.target or ""
    return Levenshtein.distance(predicted, label) / max(len(predicted), len(label))


def _is_unparsed(judgment: Judgment) -> bool:
    if judgment.probe == "score":
        return _predicted_score(judgment) == -1
    letters = len(judgment.target or "")
    expected = 2 if judgment.probe == "pair" else min(letters, len(judgment.responses) or letters)
    return len(judgment.scores or ()) < expected


BENCHMARK = Benchmark(
    descriptions=DESCRIPTIONS,
    load=load,
    metrics=metrics,
    outcomes=outcomes,
    is_public=True,
    papers_rule=lambda probe, text: numbers_in(text, probe.name, probe.target or ""),
    choices=lambda judgments: (c for j in of_probes(judgments, "pair") for c in choices_in(j, j.target)),
    credit_for_confidence=("pair/with_ties", lambda j: _is_right(j) if j.probe == "pair" else None),
    notes=notes,
    published=published,
)
