"""Public layouts -> ours. Each is a function that takes its own columns out of the cells, and returns our fields.

Layouts have no end, so no more are added: a `columns` function reads any other.
"""

import re
from statistics import fmean

from pj.case import IMAGE_MARK
from pj.data.cells import Row, as_list, as_number, filled_cells, parse_list, take
from pj.data.conversations import Turn, turns_of
from pj.data.files import parse_line
from pj.ranking import as_letters_with_ties, places_lowest_first, places_of
from pj.runtime.errors import UnusableRow

SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")


def in_our_layout(cells: Row) -> Row:
    """Choose the layout by a column that only it has. A finished prompt comes back under `finished`."""
    text = cells.get("text")
    if isinstance(text, str) and text[:1] == "{" and isinstance(packed := parse_line(text), dict):
        cells = filled_cells(packed) | cells if "chosen" in packed and take(cells, "text") else cells  # RLHF-V
    for column, layout in LAYOUTS.items():
        if column in cells and "responses" not in cells:
            fields = layout(cells)
            return cells | fields
    return cells


def _papers_builder(cells: Row) -> Row:
    fields = filled_cells(cells.pop("__normalized__")) if isinstance(cells["__normalized__"], dict) else {}
    responses = [take(fields, key) for key in ("chosen", "rejected_perception_1", "rejected_perception_2")]
    return fields | {"responses": responses, "ranking": "ABC"}


def _chosen_and_rejected(cells: Row) -> Row:
    """RLAIF-V, MM-RLHF, TRL, ms-swift and LLaMA-Factory. A response is a text, a message or a conversation."""
    chosen = take(cells, "chosen", "response", "chosen_messages")
    rejected = take(cells, "rejected", "rejected_response", "rejected_messages")
    if rejected is None:
        raise UnusableRow("it has `chosen`, but no `rejected`")
    if take(cells, "rejected_images") not in (None, [], cells.get("images")):
        raise UnusableRow("its rejected response has `rejected_images` of its own, and a case has only one set")
    turns = turns_of(take(cells, "question"))
    if not turns and isinstance(chosen, str) and isinstance(rejected, str) and SPEAKER.match(chosen):
        chosen = _transcript(chosen)
        rejected = _transcript(rejected)
    last = [turns.pop()] if turns and turns[-1].role == "assistant" else []  # ms-swift's better response
    better = turns_of(chosen, "assistant") or last
    worse = turns_of(rejected, "assistant")
    if not better or not worse or {better[-1].role, worse[-1].role} != {"assistant"}:
        raise UnusableRow("`chosen` and `rejected` must each be a response, or a conversation that ends with one")
    context = better[:-1]  # in TRL, these turns may repeat the prompt, or stand in for it
    if worse[:-1] not in (context, turns + context):
        raise UnusableRow("`chosen` and `rejected` differ before their last turns, so their questions differ")
    is_repeated = {turn.text for turn in turns} <= {turn.text for turn in context}
    question = context if is_repeated else turns + context
    return {"question": question, "responses": [better[-1].text, worse[-1].text], "ranking": "AB"}


def _transcript(dialogue: str) -> list[Row]:
    """Split one of hh-rlhf's whole dialogues into messages."""
    _, *pieces = SPEAKER.split(dialogue)  # speakers and their texts alternate
    return [{"role": role, "content": text.strip()} for role, text in zip(pieces[::2], pieces[1::2], strict=True)]


def _vl_feedback(cells: Row) -> Row:
    """Rank the responses by their mean rating. One that has no rating is left out."""
    completions = take(cells, "completions")
    try:
        if isinstance(completions, dict):  # `datasets` may store a list of records as a record of lists
            records = zip(*completions.values(), strict=True)
            completions = [dict(zip(completions, values, strict=True)) for values in records]
        rated = []
        for completion in completions:
            aspects = filter(None, (completion.get("annotations") or {}).values())
            ratings = [rating for aspect in aspects if (rating := as_number(aspect.get("Rating"))) is not None]
            rated += [(completion["response"], fmean(ratings))] if ratings else []
        if len(rated) < 2:
            return {"responses": [completion["response"] for completion in completions]}
    except (TypeError, ValueError, AttributeError, KeyError):
        raise UnusableRow("`completions` must be a list of {response, annotations}") from None
    responses, means = zip(*rated[:10], strict=True)
    return {"responses": responses, "ranking": as_letters_with_ties(places_of(means))}


def _multimodal_rewardbench(cells: Row) -> Row:
    better = take(cells, "better")
    return {
        "question": take(cells, "text") or take(cells, "question"),
        "responses": [take(cells, "output1"), take(cells, "output2")],
        "ranking": {"output1": "A", "output2": "B"}.get(str(better).strip().lower(), better),
    }


def _response(cells: Row) -> Row:
    """One response, or VL-RewardBench's list with a place for each. VLMEvalKit's copy has those under `answer`."""
    responses = as_list(take(cells, "response"))
    key = "human_ranking" if "human_ranking" in cells else "answer"
    places = parse_list(cells.get(key))
    if len(responses) < 2 or "ranking" in cells or not isinstance(places, list) or None in map(as_number, places):
        return {"responses": responses}
    del cells[key]
    return {"responses": responses, "ranking": as_letters_with_ties(places_lowest_first([*map(float, places[:10])]))}


def _verl(cells: Row) -> Row:
    if not isinstance(cells["prompt"], list) or "question" in cells:
        return {}
    reward_model = take(cells, "reward_model")
    truth = reward_model.get("ground_truth") if isinstance(reward_model, dict) else None
    return {"finished": turns_of(take(cells, "prompt")), "ground_truth": truth}


def _easy_r1(cells: Row) -> Row:
    """Images that the problem doesn't place come first."""
    problem = str(take(cells, "problem"))
    unplaced = len(as_list(cells.get("images") or cells.get("image") or None)) - problem.count(IMAGE_MARK)
    return {"finished": [Turn("user", IMAGE_MARK * unplaced + problem)], "ground_truth": take(cells, "answer")}


LAYOUTS = {
    "__normalized__": _papers_builder,
    **dict.fromkeys(["chosen", "rejected", "rejected_response", "rejected_messages"], _chosen_and_rejected),
    "completions": _vl_feedback,
    "output1": _multimodal_rewardbench,
    "response": _response,
    "problem": _easy_r1,
    "prompt": _verl,
}
