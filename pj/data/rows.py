"""Rows -> cases. Every command, and the Judge, reads its cases here. In our layout, a row is:

{"images": ["bar.png"], "question": "...", "responses": ["...", "...", "..."], "ranking": "BAC"}
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pj.case import Case, EarlierVerdict
from pj.data.cells import Row, as_list, as_text, column_name, filled_cells, gather_numbered, leaves, take, typed_number
from pj.data.columns import HOW_TO_NAME, Columns, Converter, Names, parse_columns, renamed, stored_columns
from pj.data.conversations import history_of, turns_of, without_marks
from pj.data.files import as_object, read_rows
from pj.data.finished_prompts import pinned_by_closing_line, with_finished_prompt
from pj.data.layouts import in_our_layout
from pj.data.pictures import holds_picture, refuse_unread_pictures, take_images, without_embedded
from pj.data.splits import find_split
from pj.data.verdict_files import RESERVED, split_verdict
from pj.images import ImageSpool
from pj.ranking import LETTERS, Places, parse_ranking, places_of
from pj.runtime import user_functions
from pj.runtime.errors import LeftOut, Skipped, UnusableRow, UserError, require_usable, warn

MAX_CHARACTERS = 5_000_000  # in a case, since a tokenizer needs far more memory than the text itself
CONTEXT_COLUMNS = ("input", "context", "hint")  # shown after the question, and before any options
BUILDERS_NOTES = ("labelled", "origin", "generator", "facts", "changed_facts", "paraphrased_by")


def read_cases(
    sources: str | Sequence[str],
    purpose: str,
    columns: Columns = None,
    may_lack_columns: bool = False,
    is_quiet: bool = False,
) -> tuple[list[Case], list[Skipped]]:
    """Return the cases and the skipped rows. `purpose` chooses the split. A source with no usable row is an error."""
    reader = RowReader(columns)
    spool = ImageSpool()
    cases: list[Case] = []
    skipped: list[Skipped] = []
    sources = as_list(sources)
    for source in sources:
        usable: list[Case] = []
        split = find_split(source, purpose)
        split_name = f"{source.removesuffix(f':{split.name}')}:{split.name}" if split.name else source
        for path in split.files:
            for where, row in read_rows(path, reader.named):
                try:
                    case = reader.case(row, len(cases) + len(usable) + len(skipped), path.parent, where)
                except UnusableRow as reason:
                    skipped.append(Skipped.of(where, reason))
                    continue
                name = case.source or (source if len(sources) > 1 else None)
                usable.append(replace(case, images=tuple(map(spool.put, case.images)), source=name, split=split_name))
        hint = f"Its columns are {', '.join(reader.seen):.500}. {HOW_TO_NAME}" if reader.seen else ""
        require_usable(source, len(usable), skipped, hint)
        cases += pinned_by_closing_line(usable)
    if is_quiet:
        reader.unread.clear()
    reader.report(", ".join(sources), may_lack_columns)
    if is_quiet:
        return cases, skipped
    if count := sum(bool(case.verdict and case.verdict.is_label) for case in cases):
        warn(f"{', '.join(sources)}: {count} rows have no label of their own, so their labels are a model's verdicts")
    if count := sum(bool(case.verdict and not case.images and "shown" not in case.row) for case in cases):
        warn(f"{count} verdicts have no `shown` and no image. If they had embedded ones, run their sample.py again")
    return cases, skipped


class RowReader:
    """Reads rows through the user's `columns`, and notes which columns it has seen and which it has not read."""

    def __init__(self, columns: Columns = None) -> None:
        self.naming = parse_columns(columns)
        self.named = set() if callable(self.naming) else {name for names in self.naming.values() for name in names}
        self.seen: dict[str, None] = {}  # these two are ordered sets
        self.unread: dict[str, None] = {}

    def case(self, given: Any, number: int = 0, folder: Path = Path(), where: str = "") -> Case:
        """A plain row takes three steps: `_cells`, `in_our_layout` and `_take_case`."""
        self.seen |= dict.fromkeys(map(str, as_object(given)))
        # A line of sample.py's output is unwrapped to its original row. Any other has no `shown` and no `verdict`.
        row, shown, verdict = split_verdict(given, where)
        earlier_shown = shown
        while (earlier := split_verdict(row, where))[2]:  # a file of verdicts may itself have been judged
            row, earlier_shown, _ = earlier
        is_named = callable(self.naming) or self.named & set(map(column_name, row))
        cells = _cells(row, self.naming if is_named else stored_columns(earlier_shown.get("columns")) or {}, where)
        if shown:  # the row's own paths began in another folder
            cells["images"] = shown.get("images", [])
        cells = in_our_layout(cells)
        has_no_images = cells.get("images") == []
        case = _take_case(cells, number, folder)
        if not has_no_images and not shown:
            refuse_unread_pictures(cells, bool(case.images))
        notes = [name for name in cells if name in BUILDERS_NOTES or (verdict and RESERVED.fullmatch(name))]
        self.unread |= dict.fromkeys(name for name in cells if name not in notes and cells[name] not in (None, ""))
        case = replace(case, where=where, row=without_embedded(given))
        return _with_verdict(case, verdict) if verdict else case

    def report(self, source: str, may_lack_columns: bool = False) -> None:
        """`may_lack_columns` allows data that has none of the named columns, since other data has shown them right."""
        missing = self.named - set(map(column_name, self.seen))
        if missing and not (may_lack_columns and missing == self.named):
            raise UserError(f"{source} has no column {', '.join(sorted(missing))}. It has {', '.join(self.seen):.500}")
        if self.unread:
            warn(
                f"{source}: the judge isn't shown the columns `{'`, `'.join(self.unread):.500}`. "
                "If it needs one, name it in --columns, or add it to the question in a `columns` function"
            )


def _cells(row: Row, naming: Names | Converter, where: str) -> Row:
    cells = filled_cells(row)
    if callable(naming):
        converted = user_functions.call(f"the `columns` function, on {where},", naming, dict(row))
        if converted is None:
            raise LeftOut("the `columns` function skips it")
        if not isinstance(converted, Mapping):
            raise UserError(f"{where}: the `columns` function must return a dict or None, not {converted!r:.100}")
        fields = filled_cells(dict(converted))
        texts = [text for text in leaves(fields) if isinstance(text, str)]
        pictures = {name: cell for name, cell in cells.items() if holds_picture(cell) and cell not in texts}
        cells = fields if fields.keys() & {"images", "image"} else pictures | fields
    else:
        cells = renamed(cells, naming)
    for kind in ("response", "image"):
        gather_numbered(cells, kind)
    return cells


def _take_case(cells: Row, number: int, folder: Path) -> Case:
    """Make a case of cells in our layout, and remove those that it reads."""
    case_id = take(cells, "id")
    source = take(cells, "source")
    completion = take(cells, "completion")
    case = Case(
        id=number if case_id is None else case_id if type(case_id) is int else as_text(case_id, "`id`"),
        source=as_text(source, "`source`") or None if isinstance(source, str | int) else None,
        answer=answer_text(take(cells, "answer")),
        caption=_free_text(cells, "caption"),
        completion=None if completion in (None, "") else as_text(completion, "`completion`"),
    )
    if "finished" in cells:
        turns = turns_of(take(cells, "finished"))
        case = case.with_images(take_images(cells, turns, folder))
        case = with_finished_prompt(case, turns, take(cells, "ground_truth"))
    else:
        case = _with_question_and_responses(case, cells, folder)
    texts = leaves([case.question, case.responses, case.history, case.rubric, case.reference, case.completion])
    if (length := sum(len(text or "") for text in texts)) > MAX_CHARACTERS:
        raise UnusableRow(f"it has {length:,} characters of text, over the limit of {MAX_CHARACTERS:,}")
    return case


def _with_question_and_responses(case: Case, cells: Row, folder: Path) -> Case:
    question = take(cells, "question")
    asked = turns_of(question)
    responses = take(cells, "responses")
    ends_conversation = responses is None and bool(asked) and asked[-1].role == "assistant"
    if ends_conversation:
        responses = [asked.pop().text]
    if not asked or asked[-1].role not in ("user", "tool", "observation"):
        raise UnusableRow("`question` is missing, or is a conversation that doesn't end with one")
    responses = responses or []
    fewest = 0 if case.completion else 1  # an SFT row may ask the question directly
    if not isinstance(responses, list | tuple) or not fewest <= len(responses) <= len(LETTERS):
        raise UnusableRow(f"`responses` must be a list of 1 to {len(LETTERS)} texts (in CSV: response_1, response_2)")

    has_history = isinstance(cells.get("history"), list)
    # A conversation keeps its system message in `system`. In a plain table, that column may name a response's writer.
    is_conversation = has_history or not isinstance(question, str)
    has_system = is_conversation and isinstance(cells.get("system"), str)
    system = turns_of(take(cells, "system"), "system") if has_system else []
    earlier = history_of(take(cells, "history")) if has_history else []
    turns = system + earlier + asked
    images = take_images(cells, turns, folder)
    *history, (_, last_turn) = without_marks(turns, len(images))
    return replace(
        case,
        question=_with_context(last_turn, cells),
        responses=tuple(as_text(response, f"response {i}") for i, response in enumerate(responses, 1)),
        images=images,
        places=_places(take(cells, "ranking"), len(responses)),
        rating=typed_number(take(cells, "rating")),
        history=tuple(history),
        ends_conversation=ends_conversation,
        rubric=_free_text(cells, "rubric"),
        reference=_free_text(cells, "reference"),
    )


def _with_context(question: str, cells: Row) -> str:
    """Add any context to the question, and a line for each option. Those are a list, a record, or columns A to J."""
    lines = [_free_text(cells, name) for name in CONTEXT_COLUMNS]
    options = take(cells, "options")
    if options is None and {"a", "b"} <= cells.keys():
        options = {letter: take(cells, letter.lower()) for letter in LETTERS if letter.lower() in cells}
    if not isinstance(options, dict):
        options = dict(zip(LETTERS, as_list(options), strict=False))
    for letter, option in options.items():
        text = as_text(option, "an option")
        if text != letter:
            lines.append(text if re.match(r"\(?[A-J][.):] ", text) else f"({letter}) {text}")
    return "\n".join([question, *(line for line in lines if line and f"\n{line}\n" not in f"\n{question}\n")])


def _free_text(cells: Row, name: str) -> str | None:
    """Take a column as text: a list as lines, and a record as JSON."""
    items = [item for item in as_list(take(cells, name)) if item is not None]
    lines = [item if isinstance(item, str) else json.dumps(item, ensure_ascii=False, default=str) for item in items]
    return as_text("\n".join(lines), f"`{name}`").strip() or None


def answer_text(answer: Any) -> str | None:
    """Give the answer as text. Several accepted answers become a JSON list, which the grader reads."""
    listed = [item.get("answer", item) if isinstance(item, dict) else item for item in as_list(answer)]  # as in VQA
    texts = list(dict.fromkeys(str(item) for item in listed if item is not None))
    return json.dumps(texts, ensure_ascii=False) if len(texts) > 1 else next(iter(texts), None)


def _places(ranking: Any, responses: int) -> Places:
    if ranking is None or ranking == "":
        return ()
    places = parse_ranking(str(ranking), responses)
    if places is None:
        raise UnusableRow(
            f"`ranking` is {ranking!r:.100}; it must name each of {LETTERS[:responses]} once, best first"
            + (". What a number means can't be guessed" if re.search(r"\d", str(ranking)) else "")
        )
    return places


def _with_verdict(case: Case, verdict: EarlierVerdict) -> Case:
    """The row's own label wins. Only a row with none is labelled by its judge."""
    if len(verdict.scores or case.responses) != len(case.responses) and case.responses:
        raise UnusableRow(f"its verdict is not one on its {case.size} responses")
    if not verdict.scores or case.rating is not None or case.ground_truth is not None or len(case.places) > 1:
        return replace(case, verdict=verdict)
    case = replace(case, verdict=verdict._replace(is_label=True))
    return (
        replace(case, rating=verdict.scores[0]) if case.size == 1 else replace(case, places=places_of(verdict.scores))
    )
