"""Other people's rows, renamed to our fields: the public preference layouts, and any table with --columns."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any

from pj.data.conversations import ASSISTANT, Turn, as_messages, history_of, turns_of
from pj.data.images import looks_like_image
from pj.data.text_rows import as_list_cell, as_texts, column_name
from pj.reward import LETTERS
from pj.runtime.errors import UnusableRow, UserError

Row = dict[str, Any]
Columns = Mapping[str, str | Sequence[str]] | Sequence[str] | str | None  # such as "question=query responses=a,b"

FIELDS = (
    *("question", "responses", "images", "ranking", "chosen", "rejected", "rating"),
    *("id", "source", "answer", "rubric", "reference", "caption", "completion"),
)
SYNONYMS = {  # the first that a row has is taken
    "question": ("messages", "conversations", "question", "prompt", "query", "instruction", "problem"),
    "id": ("id", "idx", "index"),
    "source": ("source", "data_source", "category", "origin_dataset"),
}
HINTS = {  # for guessing --columns from a table's names
    "question": r"quest|query|prompt|instruct|input|task|problem|^q$",
    "ranking": r"rank|winner|label|prefer(ence)?$|choice|verdict",
    "rating": r"rating|score|grade|stars",
    "chosen": r"chosen|good|better|best|preferred|accept|win|positive",
    "rejected": r"reject|bad|worse|worst|los[ei]|negative",
    "responses": r"respon|answer|output|complet|reply|candidate|generat|^[a-j]$",
}


def in_our_layout(row: Row, columns: dict[str, list[str]]) -> Row:
    """Ours and verl's are returned as they are. In the others, `question` becomes a list of messages."""
    if isinstance(ppjd := row.get("__normalized__"), dict):
        responses = [ppjd.get(key) for key in ("chosen", "rejected_perception_1", "rejected_perception_2")]
        outer = {key: row.get(key) for key in ("id", "source", "data_source")}
        return outer | ppjd | {"images": ppjd.get("image_path"), "responses": responses, "ranking": "ABC"}
    if (named := _with_columns(row, columns)) is row and (_is_verl(row) or _is_ours(row)):
        return row
    row = {str(key).lower(): value for key, value in named.items() if _is_filled(value)}
    if "problem" in row and not row.keys() & {"response", "responses", "chosen"}:
        return _easy_r1(row)
    turns, labelled = _responses(row, turns_of(first(row, ["text"] * ("output1" in row) + [*SYNONYMS["question"]])))
    if "instruction" in row and isinstance(row.get("input"), str) and turns:  # Alpaca's two parts of a question
        turns[-1] = turns[-1]._replace(text=f"{turns[-1].text}\n{row['input']}")
    system = [Turn("system", row["system"])] if isinstance(row.get("system"), str) else []
    question = as_messages([*system, *history_of(row), *turns]) if turns else None
    names = {field: first(row, SYNONYMS[field]) for field in ("id", "source")}
    # The better response is often the first, so the judge gets them in a random order.
    return row | names | labelled | {"order_is_label": True, "question": question, "prompt": None, "history": None}


def first(row: Row, keys: Sequence[str]) -> Any:
    return next((row[key] for key in keys if _is_filled(row.get(key))), None)


def _is_filled(value: Any) -> bool:
    return value is not None and not (isinstance(value, float) and math.isnan(value))  # pandas' empty cell is NaN


def _is_verl(row: Row) -> bool:
    has_responses = first(row, ("responses", "response", "chosen")) is not None
    return isinstance(row.get("prompt"), list) and (row.get("reward_model") is not None or not has_responses)


def _is_ours(row: Row) -> bool:
    is_listed = isinstance(row.get("response"), list)  # a table's reader has copied that to `responses`
    return _is_filled(row.get("question")) and first(row, ("responses", "completion")) is not None and not is_listed


def _responses(row: Row, turns: list[Turn]) -> tuple[list[Turn], Row]:
    """The conversation up to the question, and the row's `responses` with their `ranking`."""
    last = turns.pop() if turns and turns[-1].role == ASSISTANT else None  # ms-swift keeps the better response there
    if (rejected := first(row, ("rejected", "rejected_response", "rejected_messages"))) is not None:
        return _chosen_and_rejected(row, turns, first(row, ("chosen", "response")), last, rejected)
    if "chosen" in row:
        raise UnusableRow("it has `chosen`, but no `rejected`")
    if "completions" in row:
        return turns, _vl_feedback(row["completions"])
    if "output1" in row:  # Multimodal RewardBench
        ranking = _winner(row.get("better"), ["output1", "output2"])
        return turns, {"responses": [row["output1"], row.get("output2")], "ranking": ranking}
    if isinstance(row.get("response"), list):
        return turns, _vl_rewardbench(row)
    responses = row.get("responses") or ([row["response"]] if "response" in row else [last.text] if last else None)
    return turns, {"responses": responses}


def _chosen_and_rejected(
    row: Row, turns: list[Turn], chosen: Any, last: Turn | None, rejected: Any
) -> tuple[list[Turn], Row]:
    """RLAIF-V, MM-RLHF, TRL, ms-swift and LLaMA-Factory. Each response is a text, a message or a conversation."""
    if row.get("rejected_images") not in (None, [], row.get("images")):
        raise UnusableRow("its rejected response has `rejected_images` of its own, and a case has only one set")
    better = [last] if chosen is None and last else turns_of(chosen, ASSISTANT)
    worse = turns_of(rejected, ASSISTANT)
    if not better or not worse or {better[-1].role, worse[-1].role} != {ASSISTANT}:
        raise UnusableRow("`chosen` and `rejected` must each be a response, or a conversation that ends with one")
    context = better[:-1]  # TRL's may repeat the prompt, or stand in for it
    if worse[:-1] not in (context, turns + context):
        raise UnusableRow("`chosen` and `rejected` differ before their last turns, so they answer different questions")
    is_repeated = {turn.text for turn in turns} <= {turn.text for turn in context}
    labelled = {"responses": [better[-1].text, worse[-1].text], "ranking": "AB"}
    return context if is_repeated else turns + context, labelled


def _vl_feedback(completions: Any) -> Row:
    """Ranked by the mean of each response's ratings. One that has none is left out."""
    if isinstance(completions, dict):  # `datasets` may store a list of records as a record of lists
        completions = [
            dict(zip(completions, values, strict=True)) for values in zip(*completions.values(), strict=False)
        ]
    if not isinstance(completions, list) or not all(isinstance(completion, dict) for completion in completions):
        raise UnusableRow("`completions` must be a list of {response, annotations}")
    ranks = []
    for completion in completions:
        aspects = completion["annotations"].values() if isinstance(completion.get("annotations"), dict) else ()
        ratings = [as_number(aspect.get("Rating")) for aspect in aspects if isinstance(aspect, dict)]
        ranks.append(-fmean(known) if (known := [rating for rating in ratings if rating is not None]) else None)
    rated = [i for i, rank in enumerate(ranks) if rank is not None]
    kept = rated if len(rated) > 1 else range(len(ranks))
    return {"responses": [completions[i].get("response") for i in kept], "ranking": _by_rank([ranks[i] for i in kept])}


def _vl_rewardbench(row: Row) -> Row:
    """A rank for each response, 0 for the best. VLMEvalKit's copy has them under `answer`."""
    key = "human_ranking" if "human_ranking" in row else "answer"
    ranks = as_list_cell(row[key]) if isinstance(row.get(key), str) else row.get(key)
    if "ranking" in row or not isinstance(ranks, list) or None in map(as_number, ranks):
        return {"responses": row["response"]}
    if len(ranks) != len(row["response"]):
        raise UnusableRow(f"`{key}` has {len(ranks)} ranks for {len(row['response'])} responses")
    return {"responses": row["response"], "ranking": _by_rank([*map(as_number, ranks)]), key: None}


def _easy_r1(row: Row) -> Row:
    """A finished prompt and a ground truth, as verl's are. Images that it doesn't place come first."""
    images, problem = row.get("images") or row.get("image") or [], str(row["problem"])
    marks = "<image>" * ((len(images) if isinstance(images, list) else 1) - problem.count("<image>"))
    prompt = [{"role": "user", "content": marks + problem}]
    return row | {"prompt": prompt, "reward_model": {"ground_truth": row.get("answer")}, "answer": None}


def as_number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        return float(value) if math.isfinite(float(value)) else None
    return None


def ranking_with_ties(ranks: Sequence[float]) -> str:
    """Such as B>A=C, with the lowest rank first."""
    levels = ([LETTERS[i] for i, rank in enumerate(ranks) if rank == level] for level in sorted(set(ranks)))
    return ">".join(map("=".join, levels))


def _by_rank(ranks: Sequence[float | None]) -> str | None:
    known = [rank for rank in ranks if rank is not None]
    return ranking_with_ties(known) if len(known) == len(ranks) <= len(LETTERS) else None


def _winner(label: Any, names: Sequence[str]) -> Any:
    """A label may name the better of two responses' columns, or be like model_a. Any other is left as it is."""
    if not isinstance(label, str) or len(names) != 2:
        return label
    if column_name(label) in names:
        return LETTERS[names.index(column_name(label))]
    return match[1] if (match := re.fullmatch(r"[a-z]+[ _]([ab])", column_name(label))) else label


def parse_columns(columns: Columns) -> dict[str, list[str]]:
    """Each of our fields that is named, with its columns."""
    entries = columns.split() if isinstance(columns, str) else columns or []
    pairs = entries.items() if isinstance(entries, Mapping) else (entry.partition("=")[::2] for entry in entries)
    parsed = {}
    for key, names in pairs:
        field = {"image": "images", "response": "responses"}.get(key, key)
        parsed[field] = [column_name(name) for name in (names.split(",") if isinstance(names, str) else names)]
        if field not in FIELDS or not all(parsed[field]):
            raise UserError(f"columns: {key!r} must be FIELD=COLUMN, with a field among {', '.join(FIELDS)}")
        if len(parsed[field]) > 1 and field not in ("responses", "images"):
            raise UserError(f"columns: {field} takes one column. Only responses and images take several")
    return parsed


def _with_columns(row: Row, columns: dict[str, list[str]]) -> Row:
    """The row itself if it has none of them, so that files in several layouts can be read together."""
    cells, used = {column_name(str(key)): value for key, value in row.items()}, set().union(*columns.values())
    if used.isdisjoint([*cells, *map(column_name, getattr(row, "as_typed", ()))]):  # which has its empty cells too
        return row
    named = {key: value for key, value in cells.items() if key not in used}
    for field, names in columns.items():
        values: list[Any] = [cells.get(name) for name in names]
        while len(values) > (2 if field == "responses" else 1) and not _is_filled(values[-1]):
            values.pop()
        if len(names) == 1 and field in ("responses", "images") and isinstance(values[0], str):
            values = as_texts(values[0]) or values
        is_several = field in ("responses", "images") and _is_filled(values[0]) and not isinstance(values[0], list)
        named[field] = values if is_several or len(values) > 1 else values[0]
    rivals = {key for field in columns for key in SYNONYMS.get(field, ())} - columns.keys()  # or they would be taken
    if columns.keys() & {"responses", "chosen"}:
        rivals |= {"chosen", "rejected", "completions", "output1", "response", "responses"} - columns.keys()
    named["ranking"] = _winner(named.get("ranking"), columns.get("responses", ()))
    return {key: value for key, value in named.items() if key not in rivals}


def suggest_columns(row: Row) -> str:
    """What to tell the user of a file in which no row is usable."""
    left = {str(key): value for key, value in row.items() if _is_filled(value) and value != ""}
    guess = {"images": [key for key, value in left.items() if looks_like_image(value)]}
    for field, pattern in HINTS.items():
        taken = {name for names in guess.values() for name in names}
        fits = [key for key in left if key not in taken and re.search(pattern, key.lower())]
        fits = [key for key in fits if not re.search(r"(^|_)(id|name|model|type)$", key.lower())]
        if field in ("ranking", "rating"):  # a label is short
            fits = [key for key in fits if len(str(left[key])) <= 20]
        guess[field] = fits if field == "responses" else fits[:1]
    if not (guess["chosen"] and guess["rejected"]):
        guess["responses"] += guess.pop("chosen") + guess.pop("rejected")
    else:
        del guess["responses"]
    taken = {name for names in guess.values() for name in names}
    prose = [key for key, value in left.items() if key not in taken and isinstance(value, str) and " " in value]
    prose.sort(key=lambda key: not left[key].endswith("?"))
    guess["question"] = guess["question"] or prose[:1]
    if guess.get("responses") == []:
        guess["responses"] = [key for key in prose if key not in guess["question"]]
    flags = [f"{field}={','.join(guess[field])}" for field in FIELDS if guess.get(field)]
    hint = " ".join(f"'{flag}'" if " " in flag else flag for flag in flags)
    is_new = any(names != [field] for field, names in guess.items() if names)
    is_whole = guess["question"] and (guess.get("responses") or guess.get("chosen"))
    found = f"Its columns are {', '.join(map(str, row)):.500}."
    return (
        f"{found} If that is the cause, try --columns {hint}"
        if is_new and is_whole
        else f"{found} --columns names them"
    )
