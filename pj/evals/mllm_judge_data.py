"""The files of MLLM-as-a-Judge (Chen et al., 2024), with their irregularities."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from pj import ranks
from pj.cases import Skipped, case_from_row
from pj.errors import UnusableRow, UserError, first_line
from pj.evals.judgments import Probe, spread
from pj.evals.mllm_judge import IMAGE_SIDE, TASKS, label_for
from pj.evals.perturb import square
from pj.files import as_object, read_rows
from pj.images import edited

REPOSITORY = "https://github.com/Dongping-Chen/MLLM-Judge"


def probes(source: str | None, limit: int | None) -> tuple[list[Probe], list[Skipped]]:
    """`limit` is for each task."""
    root = Path(source).expanduser() if source else ranks.once_per_node(_fetch)
    if not (files := _files(root)):
        raise UserError(f"{root}: found no score.jsonl, pair.jsonl or batch.jsonl. Give a clone of {REPOSITORY}")
    by_task: dict[str, list[Probe]] = {task: [] for task in TASKS}
    skipped = []
    for path in files:
        places = [folder / "image" for folder in path.absolute().parents[:3]]
        images = next(filter(Path.is_dir, places), path.parent)
        for number, (where, row) in enumerate(read_rows(path)):
            try:
                probe = _probe(row, number, images, where)
                by_task[probe.name].append(probe)
            except UnusableRow as reason:
                skipped.append(Skipped(where, str(reason)))
    return [probe for own in by_task.values() for probe in spread(own, lambda probe: probe.group, limit)], skipped


def is_at(source: str) -> bool:
    """Whether --data names this benchmark, and not cases."""
    first_rows = [next(read_rows(path), ("", None))[1] for path in _files(Path(source).expanduser())]
    return any(isinstance(row, dict) and "instruction" in row and "question" not in row for row in first_rows)


def _files(root: Path) -> list[Path]:
    if root.is_file():
        return [root]
    for folder in (root / "Dataset/Benchmark", root / "Benchmark", root):
        if files := [path for task in TASKS if (path := folder / f"{task}.jsonl").is_file()]:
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
    case = case_from_row(ours, number, images, where)
    shown = case.with_images(edited(image, square, IMAGE_SIDE) for image in case.images)
    return Probe(task, number, shown, case, label, row["original_dataset"])


def _fetch() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "perception-judge")
    clone = cache / "MLLM-Judge"
    if clone.exists():
        return clone
    print(f"fetching {REPOSITORY} into {clone}", file=sys.stderr)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:  # so that half a clone is never taken for a whole one
            command = ["git", "clone", "--depth", "1", "--", REPOSITORY, f"{scratch}/clone"]
            subprocess.run(command, check=True, env=os.environ | {"GIT_TERMINAL_PROMPT": "0"})
            if not clone.exists():  # another node may share this disk
                shutil.move(f"{scratch}/clone", clone)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = "git failed, as it says above" if isinstance(error, subprocess.SubprocessError) else first_line(error)
        raise UserError(
            f"{REPOSITORY} could not be fetched ({cause}). Check git and the network, or give a copy with --data"
        ) from None
    return clone
