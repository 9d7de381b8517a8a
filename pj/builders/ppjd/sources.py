"""Read drafts one at a time, from an MMPR v1.2 folder or from a file in a layout of docs/building.md."""

import json
import random
import re
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from pj.builders.draft import ANSWER_COLUMNS, Draft, from_row, read_question
from pj.builders.ppjd.generate import with_latex_restored
from pj.data.cells import Row, as_number, as_text, take
from pj.data.files import parse_line, read_rows
from pj.data.layouts import in_our_layout
from pj.data.rows import answer_text
from pj.data.splits import data_files
from pj.evals.judgments import round_robin
from pj.images import ImageSpool
from pj.ranking import parse_ranking
from pj.runtime.errors import UnusableRow, UserError, first_line, warn
from pj.runtime.ranks import seed_for

TOP_SCORE = 5
SCORE_COLUMNS = ("human_str", "human", "human_answer", "human_score", "score")
RESPONSE_COLUMNS = ("chosen", "response", "correct_response")


def read_drafts(source: str, images: Path | None, seed: int) -> Iterator[Draft]:
    """Yield a draft for each row. Image paths start at `images`, or else beside the file."""
    if is_mmpr(source):
        yield from _read_mmpr(Path(source).expanduser(), images, seed)
        return
    if re.fullmatch(r"(?i)OpenGVLab/MMPR[\w.-]*", source) and not Path(source).exists():
        raise UserError(f"{source} is made of archives. Download it with `hf download`, unpack it, and give its folder")
    spool = ImageSpool()
    for path in data_files(source, "train"):
        for where, row in read_rows(path):
            draft = from_row(where, path.stem, row, partial(_fill, images=images or path.parent))
            draft.images = tuple(map(spool.put, draft.images))
            yield draft


def is_mmpr(source: str) -> bool:
    return Path(source, "meta.json").expanduser().is_file()


def _fill(draft: Draft, cells: Row, images: Path) -> None:
    if "__normalized__" in cells:
        cells = in_our_layout(cells)
        responses = cells["responses"]
        draft.generator = "the released pipeline"
    else:
        score = take(cells, *SCORE_COLUMNS)
        draft.is_human_scored = score is not None
        if draft.is_human_scored and as_number(score) != TOP_SCORE:
            draft.dropped = UnusableRow(f"its score is not {TOP_SCORE}", f"it is {score!r}")
            return
        responses = [_correct_response(cells, draft.is_human_scored)]
    read_question(draft, cells, responses, images)
    # The rewrites will be stripped, so a leading space would give r_c away.
    draft.responses = [with_latex_restored(response, draft.responses[0]).strip() for response in draft.responses]
    draft.answer = with_latex_restored(as_text(answer_text(take(cells, *ANSWER_COLUMNS)) or "", "its answer"), "")
    if not (draft.answer or draft.is_human_scored or draft.generator):
        draft.dropped = UnusableRow("it has no true answer", f"give one of {', '.join(ANSWER_COLUMNS)}")


def _correct_response(cells: Row, is_human_scored: bool) -> Any:
    responses = take(cells, "responses")
    if not isinstance(responses, list):  # in MLLM-as-a-Judge's scored rows, the response is the `answer`
        return take(cells, *RESPONSE_COLUMNS, *["answer"] * is_human_scored)
    places = parse_ranking(str(take(cells, "ranking") or "A" * (len(responses) == 1)), len(responses))
    if not places or places.count(0) > 1:
        raise UnusableRow("it has no `ranking` that says which response is right")
    return responses[places.index(0)]


def _read_mmpr(folder: Path, images: Path | None, seed: int) -> Iterator[Draft]:
    """Take a row from each of MMPR's data sets in turn, so that the small ones weigh as much as the large."""
    try:
        meta = json.loads((folder / "meta.json").read_bytes())
        wanted = [name for name in meta if meta[name]["annotation"].endswith("_correctness_rules.jsonl")]
        files = {name: file for name in wanted if (file := _unpacked(folder, meta[name]["annotation"])).is_file()}
        roots = {name: _unpacked(images or folder, meta[name]["root"] or "") for name in files}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{folder / 'meta.json'} is not MMPR's index: {first_line(error)}") from None
    if not files:
        raise UserError(f"{folder}: found no *_correctness_rules.jsonl in its meta.json. Unpack the annotations")
    if len(files) < len(wanted):
        warn(f"{folder} has only {len(files)} of the {len(wanted)} files in its meta.json")
    return round_robin(_shuffled(file, name, roots[name], seed) for name, file in files.items())


def _unpacked(folder: Path, listed: str) -> Path:
    """Find a listed path. Archives may unpack into images/images, and --images may name that folder itself."""
    path = Path(listed.rpartition("MMPR-v1.2/")[2])
    candidates = [folder / path, folder.joinpath(*path.parts[:1], path), folder.joinpath(*path.parts[1:])]
    return next(filter(Path.exists, candidates), candidates[0])


def _shuffled(path: Path, source: str, images: Path, seed: int) -> Iterator[Draft]:
    """Yield a file's rows in random order. Only the lines' offsets are held in memory."""
    with path.open("rb") as file:
        starts = list(enumerate([0, *accumulate(map(len, file))][:-1], 1))
        random.Random(seed_for(seed, source)).shuffle(starts)
        for number, start in starts:
            file.seek(start)
            if line := file.readline().strip():
                yield from_row(f"{path}, line {number}", source, parse_line(line), partial(_fill, images=images))
