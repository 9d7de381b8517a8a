"""Write judgments.jsonl, and read any version of it, or the result files of the paper's code."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from pj import migrate
from pj.config import BENCHMARKS
from pj.data.cases import Skipped, require_usable
from pj.data.files import as_object, read_rows
from pj.data.rankings import ranking_from
from pj.evals.benchmarks import benchmark_named, mllm_judge, perception
from pj.evals.judgments import Judgment
from pj.runtime.errors import UnusableRow, UserError
from pj.runtime.storage import atomic_write, require_known_format

FORMAT = 3
FILE = "judgments.jsonl"
FIELDS = [field.name for field in fields(Judgment) if field.name != "shown"]
REQUIRED = [field.name for field in fields(Judgment) if field.default is MISSING and field.default_factory is MISSING]
TYPES: dict[str, Any] = dict.fromkeys(FIELDS, str) | {
    **{"seed": int, "row": int, "complete": bool, "failed": bool, "id": str | int | None},
    **{"target": str | None, "error": str | None, "scores": list | None, "confidence": float | int | None},
    **{"responses": list, "image_files": dict, "settings": dict},
}
PAPER_FILE = re.compile(rf"(?P<model>.+?)(?:_(?P<seed>\d+))?_(?P<task>{'|'.join(mllm_judge.TASKS)})")


def write(path: Path, judgments: Sequence[Judgment]) -> None:
    with atomic_write(path) as file:
        for j in judgments:
            derived = {"blind": j.probe in perception.BLIND, "ranking": ranking_from(j.scores) if j.scores else None}
            file.write(json.dumps({"format": FORMAT, **{name: getattr(j, name) for name in FIELDS}, **derived}) + "\n")


def files_at(paths: Sequence[Path]) -> list[Path]:
    """A folder stands for its judgments.jsonl. A file named twice counts once."""
    files = [path / FILE if path.is_dir() else path for path in paths]
    return list({path.resolve(): path for path in files}.values())


def read(paths: Sequence[Path], taken: Sequence[str] = ()) -> tuple[list[Judgment], list[Skipped]]:
    """A judge's name gets its path appended if the name is `taken`, or if an earlier file has the same judgments."""
    judgments: list[Judgment] = []
    skipped: list[Skipped] = []
    seen: set[tuple[str, str, int, str]] = set()
    for path in files_at(paths):
        loaded, unusable = _read_file(path)
        clashing = {j.judge for j in loaded if j.judge in taken or (j.judge, j.bench, j.seed, j.probe) in seen}
        for j in loaded:
            if j.judge in clashing:
                j.judge = f"{j.judge} ({path.parent if PAPER_FILE.fullmatch(path.stem) else path})"
        seen |= {(j.judge, j.bench, j.seed, j.probe) for j in loaded}
        judgments += loaded
        skipped += unusable
    return judgments, skipped


def _read_file(path: Path) -> tuple[list[Judgment], list[Skipped]]:
    if not path.is_file():
        raise UserError(f"{path}: no such file. --judgments takes an --out folder, or the paper's result files")
    judgments: dict[tuple[Any, ...], Judgment] = {}
    skipped = []
    for number, (where, row) in enumerate(read_rows(path)):
        try:
            row = as_object(row)
            j = _from_our_row(row, number, path) if "format" in row else _from_paper_row(row, number, path, where)
            if j.bench == "mllm-judge" and "score_format" not in j.settings and j.confidence is None:
                j.scores = mllm_judge.numbers_in(j.text, j.probe, j.target or "") or None
            if judgments.setdefault((j.judge, j.bench, j.seed, j.probe, j.row), j) is not j:
                raise UnusableRow("it repeats an earlier judgment")
        except UnusableRow as reason:
            skipped.append(Skipped(where, str(reason)))
    require_usable(str(path), len(judgments), skipped, "docs/evaluation.md")
    return list(judgments.values()), skipped


def _from_our_row(row: dict[str, Any], number: int, path: Path) -> Judgment:
    if type(row["format"]) is not int:
        raise UnusableRow("its `format` is not a number")
    require_known_format(path, row["format"], FORMAT)
    row = migrate.judgment(row, number, path)
    values = {name: row[name] for name in FIELDS if name in row}
    wrong = [name for name, value in values.items() if not isinstance(value, TYPES[name])]
    if wrong := wrong or [name for name in REQUIRED if name not in values]:
        raise UnusableRow(f"its `{wrong[0]}` is missing or of the wrong type")
    judgment = Judgment(**values)
    if not _is_consistent(judgment):
        raise UnusableRow("its `bench`, `probe`, `target` and `scores` don't fit together")
    return judgment


def _is_consistent(j: Judgment) -> bool:
    if j.bench not in BENCHMARKS or not all(isinstance(response, str) for response in j.responses):
        return False
    if not all(type(score) in (int, float) and 0 <= score < math.inf for score in j.scores or ()):
        return False
    return benchmark_named(j.bench).is_valid(j)


def _from_paper_row(row: dict[str, Any], number: int, path: Path, where: str) -> Judgment:
    if not all(isinstance(row.get(key), str) for key in ("text", "dataset")) or "gt" not in row:
        raise UnusableRow("expected a judgment of ours, or the paper's `text`, `gt` and `dataset`")
    name = PAPER_FILE.fullmatch(path.stem)
    if not name:
        raise UserError(f"{path}: the file name has no task. Rename it to <model>_<seed>_<score|pair|batch>.jsonl")
    seed = int(name["seed"] or 0)
    label = mllm_judge.label_for(name["task"], row["gt"])
    return Judgment(
        "mllm-judge", name["model"], seed, name["task"], number, label, row["text"], row["dataset"], where=where
    )
