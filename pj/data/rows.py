"""Rows -> cases. A row is in our layout or verl's, once layouts.py has renamed any other."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pj.case import Case
from pj.data.cases import Skipped, require_usable
from pj.data.columns import HOW_TO_NAME, Columns, Naming, names_in, parse_columns, renamed
from pj.data.conversations import MARK, USER, Turn, history_of, turns_of, without_marks
from pj.data.files import as_list, as_object, is_unicode, read_rows
from pj.data.images import ImageSpool
from pj.data.layouts import Row, as_number, in_our_layout, is_filled, ranking_with_ties
from pj.data.notices import Notices
from pj.data.row_images import images_of, images_shown, own_columns, refuse_videos
from pj.data.splits import data_files
from pj.data.text_rows import as_texts, column_name
from pj.data.verdict_rows import EarlierVerdict, without_verdict
from pj.reward import LETTERS, TIE
from pj.runtime.errors import UnusableRow, warn

MAX_CASE_CHARACTERS = 5_000_000  # limited because a tokenizer needs far more memory than the text itself


def read_cases(
    sources: str | list[str],
    purpose: str,
    spool: ImageSpool | None = None,
    keep_rows: bool = False,
    columns: Columns = None,
) -> tuple[list[Case], list[Skipped]]:
    """Return the cases and the skipped rows. Embedded images are moved out of memory, to `spool`, if one is given."""
    found = [case for _, case in rows_and_cases(sources, purpose, spool, keep_rows, columns)]
    return [case for case in found if isinstance(case, Case)], [row for row in found if isinstance(row, Skipped)]


def rows_and_cases(
    sources: str | list[str], purpose: str, spool: ImageSpool | None, keep_rows: bool, columns: Columns
) -> Iterator[tuple[Row, Case | Skipped]]:
    """Yield each row with its case, or why it has none. A source with no usable row is an error."""
    sources = as_list(sources)
    named = parse_columns(columns)
    wanted = names_in(named)
    unseen = set(wanted)
    number = 0
    for source in sources:
        usable = 0
        skipped = []
        example: Row = {}
        notices = Notices()
        for path in data_files(source, purpose):
            for where, row in read_rows(path, wanted):
                cells = getattr(row, "as_typed", row) if isinstance(row, dict) else {}
                example = example or cells
                if unseen:
                    unseen -= {column_name(str(key)) for key in cells}
                try:
                    case = case_from_row(row, number, path.parent, where, named, keep_rows)
                    case = replace(case, source=case.source or (source if len(sources) > 1 else None))
                except UnusableRow as reason:
                    skipped.append(Skipped(where, str(reason)))
                    yield cells, skipped[-1]
                else:
                    usable += 1
                    notices.add(cells, case)
                    yield cells, case.with_images(map(spool.put, case.images)) if spool else case
                number += 1
        found = ", ".join(map(str, example))
        hint = f"Its columns are {found:.500}. {HOW_TO_NAME}"
        require_usable(source, usable, skipped, hint=hint if example else "")
        if purpose != "test":  # a public benchmark's columns aren't the user's to name
            notices.tell(source)
    if unseen:
        warn(f"{', '.join(sources)} has no column {', '.join(sorted(unseen))}")


def case_from_row(
    row: Any, number: int, folder: Path, where: str, columns: Naming | None = None, keep_row: bool = False
) -> Case:
    """Every reader, --columns and the Judge's methods make their cases here."""
    given = as_object(row, "an object with `question` and `responses`")
    judged = without_verdict(given, columns or {})
    if judged.images:  # the row may have lost them, and some layouts count them
        judged.row["images"] = judged.images
    refuse_videos(judged.row)
    named = renamed(judged.row, judged.columns)
    row = in_our_layout(judged.row) if named is None else in_our_layout(named, is_renamed=not callable(judged.columns))
    row = {key: value if is_filled(value) else None for key, value in row.items()}
    is_finished = isinstance(row.get("prompt"), list)
    turns = turns_of(row["prompt"]) if is_finished else history_of(row)
    if not is_finished and (turns or isinstance(row.get("question"), list)):
        turns += turns_of(row.get("question"))
    case_id = number if row.get("id") is None else row["id"]
    case = Case(
        id=case_id if type(case_id) is int else _text(case_id, "`id`"),
        images=images_of(row, turns, folder) if judged.images is None else images_shown(judged.images, folder),
        answer=answer_text(row.get("answer")),
        caption=row["caption"] if isinstance(row.get("caption"), str) and row["caption"].strip() else None,
        completion=None if row.get("completion") in (None, "") else _text(row["completion"], "`completion`"),
        where=where,
        source=next((str(row[key]) for key in ("source", "data_source") if _is_name(row.get(key))), None),
        row=own_columns(given) if keep_row else {},
    )
    case = _with_verl_prompt(case, row, turns) if is_finished else _with_responses(case, row, turns)
    if judged.verdict:
        case = _with_verdict(case, judged.verdict)
    texts = [case.question, *case.responses, case.completion, case.caption, case.rubric, case.reference]
    texts += [text for _, text in case.messages + case.history]
    length = sum(len(text or "") for text in texts)
    if length > MAX_CASE_CHARACTERS:
        raise UnusableRow(f"it has {length:,} characters of text, over the limit of {MAX_CASE_CHARACTERS:,}")
    return case


def answer_text(answer: Any) -> str | None:
    """Give the answer as text. Several accepted answers become a JSON list, which the grader reads."""
    listed = [own.get("answer", own) if isinstance(own, dict) else own for own in as_list(answer)]  # as VQA lists them
    texts = list(dict.fromkeys(str(own) for own in listed if own is not None))
    return json.dumps(texts, ensure_ascii=False) if len(texts) > 1 else next(iter(texts), None)


def _with_responses(case: Case, row: Row, turns: list[Turn]) -> Case:
    *history, (role, question) = without_marks(turns, len(case.images)) if turns else [(USER, row.get("question"))]
    question = _text(question, "`question`")
    responses = row.get("responses") or []
    if role not in (USER, "tool", "observation"):
        raise UnusableRow(f"its conversation ends with a turn of the {role}, and not with a question")
    fewest = 0 if case.completion else 1  # an SFT row may ask the question directly
    if not isinstance(responses, list | tuple) or not fewest <= len(responses) <= len(LETTERS):
        raise UnusableRow(f"`responses` must be a list of 1 to {len(LETTERS)} texts (in CSV: response_1, response_2)")
    if all(isinstance(text, str) and (as_texts(text) or text == "[null]") for text in (question, *responses)):
        raise UnusableRow(
            "its question and responses are all lists written as text, and their meaning can't be guessed"
        )
    ranking, places = _ranking(row.get("ranking"), len(responses))
    rating = row.get("rating")
    if isinstance(rating, str):
        rating = re.sub(r"^\s*(-?\d+),(\d\d?)\s*$", r"\1.\2", rating)  # 2,5 is 2.5, but 1,234 could be either
    return replace(
        case,
        question=question,
        responses=tuple(_text(response, f"response {i}") for i, response in enumerate(responses, 1)),
        ranking=ranking,
        places=places,
        order_is_label=row.get("order_is_label") is True,
        history=tuple((role, _text(text, "an earlier turn")) for role, text in history),
        rating=as_number(rating),
        rubric=_guide(row.get("rubric"), "`rubric`"),
        reference=_guide(row.get("reference"), "`reference`"),
    )


def _with_verdict(case: Case, verdict: EarlierVerdict) -> Case:
    """The row's own label wins. Only a row with none is labelled by its judge."""
    scores = verdict.scores
    if any(own and len(own) != case.size for own in (scores, verdict.order)):
        raise UnusableRow(f"its verdict is not one on its {case.size} responses")
    has_label = case.rating is not None or case.ground_truth is not None or (case.ranks and case.size > 1)
    if verdict.correction:
        ranking, places = _ranking(verdict.correction, case.size)
        if has_label and (ranking, places) != (case.ranking, case.places):
            raise UnusableRow("its `ranking` or `winner` fits neither its `scores` nor its own label: mend that label")
        return replace(case, verdict=verdict, ranking=ranking, places=places)
    if has_label or not scores:
        return replace(case, verdict=verdict)
    case = replace(case, verdict=replace(verdict, is_label=True))
    if case.size == 1:
        return replace(case, rating=scores[0])
    ranking, places = _ranking(ranking_with_ties([-score for score in scores]), case.size)
    return replace(case, ranking=ranking, places=places)


def _guide(value: Any, name: str) -> str | None:
    """Give a rubric or a reference as text: a list as lines, and a record as JSON."""
    items = [item for item in (value if isinstance(value, list) else [value]) if item is not None]
    lines = [item if isinstance(item, str) else json.dumps(item, ensure_ascii=False, default=str) for item in items]
    return _text("\n".join(lines), name).strip() or None


def _with_verl_prompt(case: Case, row: Row, turns: list[Turn]) -> Case:
    if not turns or not all(isinstance(message, dict) for message in row["prompt"]):
        raise UnusableRow("`prompt` must be a list of {role, content}")
    messages = tuple((turn.role, _text(turn.text, "a content")) for turn in turns)
    if any(role not in ("system", "user", "assistant") for role, _ in messages):
        raise UnusableRow("each role in `prompt` must be system, user or assistant")
    marks = sum(content.count(MARK) for role, content in messages if role == USER)
    if marks < len(case.images):
        raise UnusableRow(f"it has {len(case.images)} images, but its prompt has only {marks} <image> marks")
    if marks and not case.images:
        raise UnusableRow("its prompt has an <image> mark, but the row has no `images`")
    truth = row["reward_model"].get("ground_truth") if isinstance(row.get("reward_model"), dict) else None
    case = replace(case, messages=messages, ground_truth=None if truth is None else str(truth))
    if case.size == 1:
        case = replace(case, rating=as_number(truth))
    try:  # without headings, only the ground truth tells how many responses the prompt holds
        return replace(case, ranking=_ranking(truth, case.size or max(2, len(str(truth).strip())))[0])
    except UnusableRow:  # a custom reward function may still be able to use it
        return case


def _is_name(value: Any) -> bool:
    return type(value) is int or (isinstance(value, str) and value != "" and is_unicode(value))


def _text(value: Any, name: str) -> str:
    if not is_filled(value):
        raise UnusableRow(f"{name} is missing")
    if type(value) not in (str, int, float):
        raise UnusableRow(f"{name} must be text, not {type(value).__name__}")
    if not is_unicode(str(value)):
        raise UnusableRow(f"{name} holds half of a surrogate pair, which is not valid Unicode")
    return str(value)


def _ranking(value: Any, responses: int) -> tuple[str | None, tuple[int, ...]]:
    """Parse a label into a case's `ranking`, or into its `places` if some of three or more responses tie."""
    if value in (None, ""):
        return None, ()
    written = re.sub(r"[\s>,]", "", str(value)).upper()
    if responses == 2 and (written in ("A", "B", TIE, "A=B", "B=A") or re.fullmatch(r"TIE(\(\w+\))?", written)):
        return {"A": "AB", "B": "BA"}.get(written, TIE), ()
    if as_number(value) is not None:
        raise UnusableRow(f"`ranking` is {value!r:.100}, and what a number means can't be guessed; give letters")
    levels = re.findall(r"[A-Z](?:=[A-Z])*", written)
    letters = "".join(sorted(written.replace("=", "")))
    if "".join(levels) != written or letters != LETTERS[:responses] or responses > len(LETTERS):
        raise UnusableRow(f"`ranking` is {value!r:.100}; it must name each of {LETTERS[:responses]} once, best first")
    if "=" not in written:
        return written, ()
    place_of = {letter: place for place, level in enumerate(levels) for letter in level}
    return None, tuple(place_of[letter] for letter in LETTERS[:responses])
