"""Write judgments.jsonl, and read any version of it, the result files of the paper's code, or files of verdicts."""

import json
import re
from argparse import Namespace
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import fields
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from pj import migrate
from pj.config import BENCHMARKS
from pj.data.cells import Row, column_name
from pj.data.files import as_object, read_rows
from pj.evals import verdicts_as_judgments
from pj.evals.benchmarks import mllm_judge, perception
from pj.evals.judgments import Judgment, Judgments, usable
from pj.ranking import LETTERS, as_letters, places_of
from pj.runtime.errors import Skipped, UnusableRow, UserError, require_usable
from pj.runtime.settings import describe
from pj.runtime.storage import require_known_format

FORMAT = 4
FILE = "judgments.jsonl"
PAPER_FILE = re.compile(rf"(?P<model>.+?)(?:_(?P<seed>\d+))?_(?P<task>{'|'.join(mllm_judge.TASKS)})")
CHECKED = TypeAdapter(Judgment)


def as_lines(judgments: Judgments) -> Iterator[str]:
    for j in judgments:
        line = {field.name: getattr(j, field.name) for field in fields(j) if field.name != "shown"}
        derived = {"blind": j.probe in perception.BLIND, "ranking": j.scores and as_letters(places_of(j.scores))}
        yield json.dumps({"format": FORMAT, **line, **derived}) + "\n"


def files_at(paths: Sequence[Path]) -> dict[Path, Path]:
    """Find each file once, by its resolved path. A folder stands for its judgments.jsonl."""
    files = [path / FILE if path.is_dir() else path for path in paths]
    return {path.resolve(): path for path in files}


def read(flags: Namespace) -> tuple[list[Judgment], list[Skipped]]:
    """Read --judgments. A judge's name gets its path appended if --ckpt or an earlier file already has that name."""
    judgments: list[Judgment] = []
    skipped = []
    numbers: dict[Hashable, int] = {}
    for path in files_at(flags.judgments).values():
        loaded, unread = verdicts_as_judgments.read(path, flags, numbers) if _holds_verdicts(path) else _read(path)
        seen = {(j.judge, j.bench, j.seed, j.probe) for j in judgments}
        clashing = {*flags.ckpt, *(j.judge for j in loaded if (j.judge, j.bench, j.seed, j.probe) in seen)}
        for j in loaded:
            j.judge += f" ({path.parent if PAPER_FILE.fullmatch(path.stem) else path})" if j.judge in clashing else ""
        judgments += loaded
        skipped += unread
    chosen = [j for j in judgments if j.bench in (flags.bench or BENCHMARKS) and j.seed in (flags.seeds or [j.seed])]
    if judgments and not usable(chosen):
        held = sorted({f"{j.bench} with seed {j.seed}" for j in usable(judgments)}) or ["only failed calls"]
        raise UserError(f"--judgments has nothing to score for this --bench and --seeds. It holds {', '.join(held)}")
    return chosen, skipped


def _holds_verdicts(path: Path) -> bool:
    """The first row that has a telling column decides, since a row whose call failed may have no scores."""
    for _, row in read_rows(path):
        names = set(map(column_name, row)) if isinstance(row, dict) else set()
        if names & {"scores", "score", "score_1", "bench", "gt"}:
            return not names & {"bench", "gt"}
    return False


def _read(path: Path) -> tuple[list[Judgment], list[Skipped]]:
    loaded: dict[object, Judgment] = {}
    skipped = []
    for number, (where, row) in enumerate(read_rows(path)):
        try:
            j = _judgment(as_object(row), number, path, where)
            if loaded.setdefault((j.judge, j.bench, j.seed, j.probe, j.row), j) is not j:
                raise UnusableRow("it repeats an earlier judgment")
        except UnusableRow as reason:
            skipped.append(Skipped(where, str(reason)))
    require_usable(str(path), len(loaded), skipped)
    return list(loaded.values()), skipped


def _judgment(row: Row, number: int, path: Path, where: str) -> Judgment:
    if type(row.get("format")) is int:
        require_known_format(path, row["format"], FORMAT)
        row = migrate.judgment(row, number, path) | {"shown": None}
    elif name := PAPER_FILE.fullmatch(path.stem):
        label = mllm_judge.label_for(name["task"], row.get("gt"))
        row = {"text": row.get("text"), "group": row.get("dataset"), "target": label, "row": number, "where": where}
        row |= {"bench": "mllm-judge", "judge": name["model"], "seed": name["seed"] or 0, "probe": name["task"]}
    elif "gt" in row:
        raise UserError(f"{path}: the file name has no task. Rename it to <model>_<seed>_<score|pair|batch>.jsonl")
    else:
        raise UnusableRow(
            "expected a judgment with its `format`, a case with its `scores`, or the paper's `text`, `gt` and `dataset`"
        )
    try:
        j = CHECKED.validate_python(row)
    except ValidationError as error:
        raise UnusableRow(f"it is no judgment: {describe(error):.200}") from None
    if j.bench == "mllm-judge":
        if "score_format" not in j.settings and j.confidence is None:
            j.scores = mllm_judge.numbers_in(j.text, j.probe, j.target or "") or None
    elif j.bench not in BENCHMARKS or not all(1 <= score <= 10 for score in j.scores or ()):
        raise UnusableRow("its `bench` is unknown, or its `scores` are not from 1 to 10")
    elif j.scores is not None:
        fits_target = set(re.findall("[A-Z]", j.target or "")) <= set(LETTERS[: len(j.scores)])
        if not j.scores or not fits_target or len(j.responses) not in (0, len(j.scores)):
            raise UnusableRow("its `scores` don't fit its `target` or its `responses`")
    return j
