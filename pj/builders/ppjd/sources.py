"""Read drafts one at a time, from an MMPR v1.2 folder or from a file in a layout of docs/building.md."""

import json
import random
import re
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pj.builders.draft import Draft
from pj.builders.ppjd.checks import MAX_CHARACTERS
from pj.builders.ppjd.generate import with_latex_restored
from pj.builders.rows import from_row, require_unicode, with_options, without_empty
from pj.data.files import read_rows
from pj.data.layouts import BUILDERS_QUESTION, PPJD_RESPONSES, SYNONYMS, Row, first
from pj.data.rows import answer_text, case_from_row
from pj.data.splits import data_files
from pj.data.text_rows import bounded_lines, parse_row
from pj.evals.judgments import round_robin
from pj.reward import LETTERS, TIE
from pj.runtime.errors import UnusableRow, UserError, first_line, warn
from pj.runtime.ranks import seed_for

TOP_SCORE = 5


def read_drafts(source: str, images: Path | None, seed: int) -> Iterator[Draft]:
    """Yield a draft for each row. Image paths start at `images`, or else beside the file."""
    if is_mmpr(source):
        yield from _read_mmpr(Path(source).expanduser(), images, seed)
        return
    if re.fullmatch(r"(?i)OpenGVLab/MMPR[\w.-]*", source) and not Path(source).exists():
        raise UserError(
            f"{source} keeps its rows and images in archives. Fetch them with `hf download {source} --repo-type "
            "dataset --local-dir MMPR`, unpack the annotations and the images there, and give --source MMPR"
        )
    for path in data_files(source, "train"):
        for where, row in read_rows(path):
            yield from_row(Draft(where, path.stem), row, _fill, images or path.parent)


def is_mmpr(source: str) -> bool:
    return Path(source, "meta.json").expanduser().is_file()


def _fill(draft: Draft, row: Row, images: Path) -> None:
    if isinstance(row.get("__normalized__"), dict):
        row = {"id": row.get("id"), "source": row.get("source"), **row["__normalized__"]}
        cells = without_empty(row)
        responses = [row.get(key) for key in PPJD_RESPONSES]
        draft.generator = "the released pipeline"
    else:
        cells = without_empty(row)
        score = first(cells, SYNONYMS["score"])
        draft.is_human_scored = score is not None
        if draft.is_human_scored and first(cells, SYNONYMS["response"]) is None:
            cells["response"] = cells.pop("answer", None)  # MLLM-as-a-Judge's name for the response
        if draft.is_human_scored and not re.fullmatch(rf"\s*{TOP_SCORE}(\.0)?\s*", str(score)):
            draft.dropped = UnusableRow(f"its score is not {TOP_SCORE}", f"it is {score!r}")
            return
        right = _correct_responses(row, cells)
        if not right:
            draft.dropped = UnusableRow("none of its responses is graded correct")
            return
        fitting = [text for text in right if len(str(text)) <= MAX_CHARACTERS]
        responses = [max(fitting or right, key=lambda text: len(str(text)))]
    fields = {
        "id": row.get("id"),
        "question": first(cells, BUILDERS_QUESTION + SYNONYMS["question"]),
        "images": first(cells, SYNONYMS["images"]),
        "responses": responses,
    }
    case = case_from_row(fields, -1, images, draft.where)

    draft.source = row["source"] if isinstance(row.get("source"), str) else draft.source
    draft.id = f"{draft.source}-{draft.where.rpartition(' ')[2]}" if row.get("id") is None else str(case.id)
    draft.images = tuple(image for image in case.images if isinstance(image, Path | bytes))
    draft.question = with_options(case.question, cells)
    # The rewrites will be stripped, so a leading space would give r_c away.
    draft.responses = [with_latex_restored(response, case.responses[0]).strip() for response in case.responses]
    answer = answer_text(first(cells, SYNONYMS["answer"]))
    draft.answer = None if answer is None else with_latex_restored(answer, "")
    require_unicode(f"{draft.question}{draft.answer}{draft.source}")
    if draft.answer is None and not (draft.is_human_scored or draft.generator):
        draft.dropped = UnusableRow("it has no true answer", f"give one of {', '.join(SYNONYMS['answer'])}")


def _correct_responses(row: Row, cells: Row) -> list[Any]:
    responses = row.get("responses")
    if not isinstance(responses, list):
        response = first(cells, SYNONYMS["response"])
        if response is None:
            raise UnusableRow(f"it has no correct response: give one of {', '.join(SYNONYMS['response'])}")
        return [response]
    if all(isinstance(response, dict) for response in responses):  # each has a `text`, and is `correct` or not
        return [response.get("text") for response in responses if response.get("correct") is True]
    case = case_from_row({"question": "", "responses": responses, "ranking": row.get("ranking")}, 0, Path(), "")
    if case.size > 1 and case.ranking in (None, TIE):
        raise UnusableRow("it has no `ranking` that says which response is right")
    return [case.responses[LETTERS.index(case.ranking[0]) if case.ranking else 0]]


def _read_mmpr(folder: Path, images: Path | None, seed: int) -> Iterator[Draft]:
    """Take a row from each of MMPR's data sets in turn, so that the small ones weigh as much as the large."""
    try:
        meta = json.loads((folder / "meta.json").read_bytes())
        entries = {name: (entry["annotation"], entry["root"]) for name, entry in meta.items()}
        wanted = {name: paths for name, paths in entries.items() if paths[0].endswith("_correctness_rules.jsonl")}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{folder / 'meta.json'} is not MMPR's index: {first_line(error)}") from None
    files = {name: _unpacked(folder, listed) for name, (listed, _) in wanted.items()}
    files = {name: file for name, file in files.items() if file.is_file()}
    if not files:
        raise UserError(f"{folder}: found no *_correctness_rules.jsonl in its meta.json. Unpack the annotations")
    if len(files) < len(wanted):
        warn(f"{folder} has only {len(files)} of the {len(wanted)} files in its meta.json")
    roots = {name: _unpacked(images or folder, wanted[name][1] or "") for name in files}
    return round_robin(_shuffled(file, name, roots[name], seed) for name, file in files.items())


def _unpacked(folder: Path, listed: str) -> Path:
    """Find a listed path. Archives may unpack into images/images, and --images may name that folder itself."""
    path = Path(listed.rpartition("MMPR-v1.2/")[2])
    candidates = [folder / path, folder.joinpath(*path.parts[:1], path), folder.joinpath(*path.parts[1:])]
    return next(filter(Path.exists, candidates), candidates[0])


def _shuffled(path: Path, source: str, images: Path, seed: int) -> Iterator[Draft]:
    """Yield a file's rows in random order. Only the line offsets are held in memory."""
    with path.open("rb") as file:
        starts = array("q", [0])
        starts.extend(file.tell() for _ in bounded_lines(file))
        order = array("q", range(len(starts) - 1))
        random.Random(seed_for(seed, source)).shuffle(order)
        for number in order:
            file.seek(starts[number])
            line = next(bounded_lines(file))
            if line.strip():
                yield from_row(Draft(f"{path}, line {number + 1}", source), parse_row(line), _fill, images)
