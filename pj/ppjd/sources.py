"""Raw rows as drafts, one at a time: from an MMPR v1.2 folder, or from a file in a layout of docs/building.md."""

import json
import random
import re
import sys
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pj.data.files import as_object, is_unicode, read_rows
from pj.data.rows import answer_text, case_from_row
from pj.data.splits import data_files
from pj.data.text_rows import bounded_lines, parse_row
from pj.evals.judgments import round_robin
from pj.ppjd.checks import MAX_CHARACTERS
from pj.ppjd.draft import D, Draft, Drop
from pj.ppjd.generate import with_latex_restored
from pj.reward import LETTERS, TIE
from pj.runtime.errors import UnusableRow, UserError, first_line
from pj.runtime.ranks import seed_for

TOP_SCORE = 5
IMAGE_KEYS = ("images", "image", "image_path")
QUESTION_KEYS = ("question", "instruction", "prompt")
RESPONSE_KEYS = ("chosen", "response", "correct_response")
ANSWER_KEYS = ("answer_gt", "ground_truth", "answer")
SCORE_KEYS = ("human_str", "human", "human_answer", "human_score", "score")
IMAGE_MARK = re.compile(r"^(?:Image-\d+: )?<image>\s*|\s*<image>$", re.MULTILINE)


def read_drafts(source: str, images: Path | None, seed: int) -> Iterator[Draft]:
    """`images` is where image paths start, if not beside the file."""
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
            yield filled(Draft(where, path.stem), row, _fill, images or path.parent)


def is_mmpr(source: str) -> bool:
    return Path(source, "meta.json").expanduser().is_file()


def filled(draft: D, row: Any, fill: Callable[..., None], *arguments: Any) -> D:
    """The draft after `fill(draft, row, *arguments)`, with the row's keys in lower case. A bad row drops it."""
    try:
        fill(draft, {key.lower(): value for key, value in as_object(row).items()}, *arguments)
    except UnusableRow as reason:
        draft.dropped = Drop("the row can't be read", str(reason))
    except Drop as drop:
        draft.dropped = drop
    return draft


def first_of(row: dict[str, Any], keys: tuple[str, ...]) -> Any:
    values = (row.get(key) for key in keys)
    return next((value for value in values if value not in (None, "", []) and value == value), None)  # NaN is empty


def with_options(question: str, row: dict[str, Any]) -> str:
    return "\n".join([IMAGE_MARK.sub("", question), *_option_lines(first_of(row, ("options", "choices")))])


def _option_lines(options: Any) -> list[str]:
    """From a list of texts, lettered or not, or from {letter: text}."""
    lettered = dict(zip(LETTERS, options, strict=False)) if isinstance(options, list) else options
    return [
        text if re.match(r"\(?[A-J][.):] ", str(text)) else f"({letter}) {text}"
        for letter, text in (lettered.items() if isinstance(lettered, dict) else ())
        if text != letter
    ]


def _fill(draft: Draft, row: dict[str, Any], images: Path) -> None:
    if isinstance(finished := row.get("__normalized__"), dict):
        row = {"id": row.get("id"), "source": row.get("source"), **finished}
        responses = [row.get(key) for key in ("chosen", "rejected_perception_1", "rejected_perception_2")]
        draft.generator = "the released pipeline"
    else:
        draft.is_human_scored = first_of(row, SCORE_KEYS) is not None
        if draft.is_human_scored and first_of(row, RESPONSE_KEYS) is None:  # MLLM-as-a-Judge's name for the response
            row = row | {"response": row.get("answer"), "answer": None}
        responses = [_correct_response(row)]
    fields = {"id": row.get("id"), "question": first_of(row, QUESTION_KEYS), "responses": responses}
    case = case_from_row(fields | {"images": first_of(row, IMAGE_KEYS)}, -1, images, draft.where)

    draft.source = row["source"] if isinstance(row.get("source"), str) else draft.source
    draft.id = f"{draft.source}-{draft.where.rpartition(' ')[2]}" if row.get("id") is None else str(case.id)
    draft.images = tuple(image for image in case.images if isinstance(image, Path | bytes))
    draft.question = with_options(case.question, row)
    # Stripped, as the rewrites will be, or a leading space would give r_c away.
    draft.responses = [with_latex_restored(response, case.responses[0]).strip() for response in case.responses]
    answer = answer_text(first_of(row, ANSWER_KEYS))
    draft.answer = None if answer is None else with_latex_restored(answer, "")
    if not is_unicode(f"{draft.question}{draft.answer}{draft.source}"):
        raise UnusableRow("it contains a lone surrogate, which is not valid Unicode")
    if draft.answer is None and not (draft.is_human_scored or draft.generator):
        raise Drop("it has no true answer", f"give one of {', '.join(ANSWER_KEYS)}")


def _correct_response(row: dict[str, Any]) -> Any:
    if (score := first_of(row, SCORE_KEYS)) is not None and not re.fullmatch(rf"\s*{TOP_SCORE}(\.0)?\s*", str(score)):
        raise Drop(f"its score is not {TOP_SCORE}", f"it is {score!r}")
    if not isinstance(responses := row.get("responses"), list):
        if (response := first_of(row, RESPONSE_KEYS)) is None:
            raise UnusableRow(f"it has no correct response: give one of {', '.join(RESPONSE_KEYS)}")
        return response
    if all(isinstance(response, dict) for response in responses):  # graded, as data/mathvision.py reads them
        if not (right := [response.get("text") for response in responses if response.get("correct") is True]):
            raise Drop("none of its responses is graded correct")
        return max(right, key=lambda text: (len(str(text)) <= MAX_CHARACTERS, len(str(text))))  # the longest that fits
    case = case_from_row({"question": "", "responses": responses, "ranking": row.get("ranking")}, 0, Path(), "")
    if case.size > 1 and case.ranking in (None, TIE):
        raise UnusableRow("it has no `ranking` that says which response is right")
    return case.responses[LETTERS.index(case.ranking[0]) if case.ranking else 0]


def _read_mmpr(folder: Path, images: Path | None, seed: int) -> Iterator[Draft]:
    """A row from each of its data sets in turn, so that the small ones weigh as much as the large."""
    try:
        meta = json.loads((folder / "meta.json").read_bytes())
        entries = {name: (entry["annotation"], entry["root"]) for name, entry in meta.items()}
        wanted = {name: paths for name, paths in entries.items() if paths[0].endswith("_correctness_rules.jsonl")}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{folder / 'meta.json'} is not MMPR's index: {first_line(error)}") from None
    files = {name: file for name, (listed, _) in wanted.items() if (file := _unpacked(folder, listed)).is_file()}
    if not files:
        raise UserError(f"{folder}: found no *_correctness_rules.jsonl in its meta.json. Unpack the annotations")
    if len(files) < len(wanted):
        print(f"warning: {folder} has only {len(files)} of the {len(wanted)} files in its meta.json", file=sys.stderr)
    roots = {name: _unpacked(images or folder, wanted[name][1] or "") for name in files}
    return round_robin(_shuffled(file, name, roots[name], seed) for name, file in files.items())


def _unpacked(folder: Path, listed: str) -> Path:
    """The archives may unpack into doubled folders, such as images/images. --images may name that folder itself."""
    path = Path(listed.rpartition("MMPR-v1.2/")[2])
    candidates = [folder / path, folder.joinpath(*path.parts[:1], path), folder.joinpath(*path.parts[1:])]
    return next(filter(Path.exists, candidates), candidates[0])


def _shuffled(path: Path, source: str, images: Path, seed: int) -> Iterator[Draft]:
    """A file's rows in random order. Only the line offsets are held in memory."""
    with path.open("rb") as file:
        starts = array("q", [0])
        starts.extend(file.tell() for _ in bounded_lines(file))
        order = array("q", range(len(starts) - 1))
        random.Random(seed_for(seed, source)).shuffle(order)
        for number in order:
            file.seek(starts[number])
            if (line := next(bounded_lines(file))).strip():
                yield filled(Draft(f"{path}, line {number + 1}", source), parse_row(line), _fill, images)
