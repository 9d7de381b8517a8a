"""Rename other people's columns to our fields: by their synonyms, or by a public layout.

Layouts have no end, so no more are added: a `columns` function reads any other.
"""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any

from pj.data.conversations import ASSISTANT, ROLES, Turn, as_messages, history_of, turns_of
from pj.data.files import as_list
from pj.data.text_rows import as_list_cell, column_name, parse_row
from pj.reward import LETTERS
from pj.runtime.errors import UnusableRow

Row = dict[str, Any]

SYNONYMS = {  # the first that a row has is taken
    "question": ("question", "prompt", "query", "instruction", "problem"),
    "images": ("images", "image", "image_path", "file_name", "filename"),
    # Only for cases:
    "messages": ("messages", "conversations"),
    "id": ("id", "idx", "index"),
    "source": ("source", "data_source", "category", "origin_dataset"),
    # Only for the builders:
    "response": ("chosen", "response", "correct_response"),
    "answer": ("answer_gt", "ground_truth", "answer"),
    "score": ("human_str", "human", "human_answer", "human_score", "score"),
    "options": ("options", "choices"),
}
BUILDERS_QUESTION = ("question", "instruction", "prompt")  # a builder prefers these to --question and to the others
ANY_CASE = ("ranking", "rating", "rubric", "reference")  # even in a row whose other names are ours
SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")
PPJD_RESPONSES = ("chosen", "rejected_perception_1", "rejected_perception_2")


def in_our_layout(row: Row, is_renamed: bool = False) -> Row:
    """Rename a row, unless it came in our layout or verl's. Its `question` then becomes a list of messages."""
    ppjd = row.get("__normalized__")
    if isinstance(ppjd, dict):
        responses = [ppjd.get(key) for key in PPJD_RESPONSES]
        outer = {key: row.get(key) for key in ("id", "source", "data_source")}
        return outer | ppjd | {"images": ppjd.get("image_path"), "responses": responses, "ranking": "ABC"}
    if not is_renamed and (_is_verl(row) or _is_ours(row)):
        return {key.lower(): value for key, value in row.items() if str(key).lower() in ANY_CASE} | row
    row = {str(key).lower(): value for key, value in row.items() if is_filled(value)}
    packed = parse_row(row["text"]) if isinstance(row.get("text"), str) and row["text"][:1] == "{" else None
    if isinstance(packed, dict) and "chosen" in packed:  # RLHF-V
        row = packed | {key: value for key, value in row.items() if key != "text"}
    if "problem" in row and not row.keys() & {"response", "responses", "chosen"}:
        return _easy_r1(row)
    keys = SYNONYMS["messages"] + SYNONYMS["question"]
    turns, labelled = _responses(row, turns_of(first(row, ("text", *keys) if "output1" in row else keys)))
    if "instruction" in row and isinstance(row.get("input"), str) and turns:  # Alpaca's two parts of a question
        turns[-1] = turns[-1]._replace(text=f"{turns[-1].text}\n{row['input']}")
    system = [Turn("system", row["system"])] if isinstance(row.get("system"), str) else []
    question = as_messages([*system, *history_of(row), *turns]) if turns else None
    names = {field: first(row, SYNONYMS[field]) for field in ("id", "source")}
    # The better response is often the first, so the judge gets them in a random order.
    return row | names | labelled | {"order_is_label": True, "question": question, "prompt": None, "history": None}


def first(row: Row, keys: Sequence[str]) -> Any:
    return next((row[key] for key in keys if is_filled(row.get(key))), None)


def is_filled(value: Any) -> bool:
    return value is not None and not (isinstance(value, float) and math.isnan(value))  # pandas' empty cell is NaN


def _is_verl(row: Row) -> bool:
    has_responses = first(row, ("responses", "response", "chosen", "chosen_messages")) is not None
    return isinstance(row.get("prompt"), list) and (row.get("reward_model") is not None or not has_responses)


def _is_ours(row: Row) -> bool:
    is_listed = isinstance(row.get("response"), list)  # a table's reader has copied that to `responses`
    return is_filled(row.get("question")) and first(row, ("responses", "completion")) is not None and not is_listed


def _responses(row: Row, turns: list[Turn]) -> tuple[list[Turn], Row]:
    """Return the conversation up to the question, and the row's `responses` with their `ranking`."""
    last = turns.pop() if turns and turns[-1].role == ASSISTANT else None  # ms-swift keeps the better response there
    rejected = first(row, ("rejected", "rejected_response", "rejected_messages"))
    if rejected is not None:
        return _chosen_and_rejected(row, turns, last, rejected)
    if "chosen" in row:
        raise UnusableRow("it has `chosen`, but no `rejected`")
    if "completions" in row:
        return turns, _vl_feedback(row["completions"])
    if "output1" in row:  # Multimodal RewardBench
        ranking = winners_letter(row.get("better"), ["output1", "output2"])
        return turns, {"responses": [row["output1"], row.get("output2")], "ranking": ranking}
    if isinstance(row.get("response"), list):
        return turns, _vl_rewardbench(row)
    response = row.get("response", last.text if last else None)
    return turns, {"responses": row.get("responses") or (None if response is None else [response])}


def _chosen_and_rejected(row: Row, turns: list[Turn], last: Turn | None, rejected: Any) -> tuple[list[Turn], Row]:
    """Read RLAIF-V, MM-RLHF, TRL, ms-swift or LLaMA-Factory. A response is a text, a message or a conversation."""
    if row.get("rejected_images") not in (None, [], row.get("images")):
        raise UnusableRow("its rejected response has `rejected_images` of its own, and a case has only one set")
    chosen = first(row, ("chosen", "response", "chosen_messages"))
    if not turns and isinstance(chosen, str) and isinstance(rejected, str) and SPEAKER.match(chosen):
        return _from_transcripts(chosen, rejected)
    better = [last] if chosen is None and last else turns_of(chosen, ASSISTANT)
    worse = turns_of(rejected, ASSISTANT)
    if not better or not worse or {better[-1].role, worse[-1].role} != {ASSISTANT}:
        raise UnusableRow("`chosen` and `rejected` must each be a response, or a conversation that ends with one")
    context = better[:-1]  # in TRL, these turns may repeat the prompt, or stand in for it
    if worse[:-1] not in (context, turns + context):
        raise UnusableRow("`chosen` and `rejected` differ before their last turns, so they answer different questions")
    is_repeated = {turn.text for turn in turns} <= {turn.text for turn in context}
    labelled = {"responses": [better[-1].text, worse[-1].text], "ranking": "AB"}
    return context if is_repeated else turns + context, labelled


def _from_transcripts(chosen: str, rejected: str) -> tuple[list[Turn], Row]:
    """Read hh-rlhf, where each is a whole dialogue. The responses begin at the last of the turns that they share."""
    length = next((i for i, pair in enumerate(zip(chosen, rejected, strict=False)) if pair[0] != pair[1]), None)
    start, speaker, _ = min(chosen, rejected, key=len)[:length].rpartition("\n\nAssistant:")
    _, *pieces = SPEAKER.split(start)  # speakers and their texts alternate
    roles = [ROLES.get(name.lower(), ASSISTANT) for name in pieces[::2]]
    turns = [Turn(role, text.strip()) for role, text in zip(roles, pieces[1::2], strict=True)]
    responses = [text.removeprefix(start + speaker).strip() for text in (chosen, rejected)]
    if not turns or any(SPEAKER.search(f".{text}") for text in responses):
        raise UnusableRow("`chosen` and `rejected` differ before their last turns, so they answer different questions")
    return turns, {"responses": responses, "ranking": "AB"}


def _vl_feedback(completions: Any) -> Row:
    """Rank the responses by their mean rating. One that has no rating is left out."""
    if isinstance(completions, dict):  # `datasets` may store a list of records as a record of lists
        records = zip(*completions.values(), strict=False)
        completions = [dict(zip(completions, values, strict=True)) for values in records]
    if not isinstance(completions, list) or not all(isinstance(completion, dict) for completion in completions):
        raise UnusableRow("`completions` must be a list of {response, annotations}")
    rated = [completion for completion in completions if _ratings(completion)]
    kept = rated if len(rated) > 1 else completions
    ranks = [-fmean(ratings) if ratings else None for ratings in map(_ratings, kept)]
    return {"responses": [completion.get("response") for completion in kept], "ranking": _by_rank(ranks)}


def _ratings(completion: Row) -> list[float]:
    aspects = completion["annotations"].values() if isinstance(completion.get("annotations"), dict) else ()
    ratings = [as_number(aspect.get("Rating")) for aspect in aspects if isinstance(aspect, dict)]
    return [rating for rating in ratings if rating is not None]


def _vl_rewardbench(row: Row) -> Row:
    """Read each response's rank, 0 for the best. VLMEvalKit's copy has them under `answer`."""
    key = "human_ranking" if "human_ranking" in row else "answer"
    ranks = as_list_cell(row[key]) if isinstance(row.get(key), str) else row.get(key)
    if "ranking" in row or not isinstance(ranks, list) or None in map(as_number, ranks):
        return {"responses": row["response"]}
    if len(ranks) != len(row["response"]):
        raise UnusableRow(f"`{key}` has {len(ranks)} ranks for {len(row['response'])} responses")
    return {"responses": row["response"], "ranking": _by_rank([*map(as_number, ranks)]), key: None}


def _easy_r1(row: Row) -> Row:
    """Rewrite the row in verl's layout. Images that the problem doesn't place come first."""
    problem = str(row["problem"])
    marks = "<image>" * (len(as_list(row.get("images") or row.get("image") or None)) - problem.count("<image>"))
    prompt = [{"role": "user", "content": marks + problem}]
    return row | {"prompt": prompt, "reward_model": {"ground_truth": row.get("answer")}, "answer": None}


def as_number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        return float(value) if math.isfinite(float(value)) else None
    return None


def ranking_with_ties(ranks: Sequence[float]) -> str:
    """Write a ranking such as B>A=C, with the lowest rank first."""
    levels = ([LETTERS[i] for i, rank in enumerate(ranks) if rank == level] for level in sorted(set(ranks)))
    return ">".join(map("=".join, levels))


def _by_rank(ranks: Sequence[float | None]) -> str | None:
    known = [rank for rank in ranks if rank is not None]
    return ranking_with_ties(known) if len(known) == len(ranks) <= len(LETTERS) else None


def winners_letter(label: Any, names: Sequence[str]) -> Any:
    """Turn a label such as model_a, or the name of the better of two columns, into a letter by position.

    Where the columns' names differ by a letter, as response_b and response_a do, the label's letters mean those.
    """
    if not isinstance(label, str):
        return label
    name = column_name(label)
    if name in names and len(names) == 2:
        return LETTERS[names.index(name)]
    if re.fullmatch(r"[a-z]+[ _-][ab]", name) and len(names) == 2:
        label = name[-1]
    differing = [letters for letters in zip(*names, strict=False) if len(set(letters)) > 1]
    own_letters = "".join(
        differing[0] if len(differing) == 1 else (re.split(r"[ _.-]", own)[-1] for own in names)
    ).upper()
    if sorted(own_letters) != list(LETTERS[: len(names)]) or not re.fullmatch(r"(?i)[a-j>=,\s]+", label):
        return label
    return label.upper().translate(str.maketrans(own_letters, LETTERS[: len(names)]))
