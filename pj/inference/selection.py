"""Judging more responses than fit in a prompt: a reward for each of a group, or the best of them.

The judge sees a few at once, as it did in training, and sees each of them in every position.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from pj.case import Case
from pj.data.conversations import ASSISTANT, as_messages, turns_of
from pj.data.images import digest
from pj.data.notices import CONTEXT
from pj.data.rows import case_from_row
from pj.inference.verdicts import Verdict
from pj.reward import LETTERS
from pj.runtime import ranks
from pj.runtime.errors import UnusableRow, UserError, excerpt

NOT_COLUMNS = {"completion_ids", "environments", "trainer_state"}  # among what TRL passes
JudgeCases = Callable[[list[Case]], Iterable[Verdict]]
Group = tuple[Case, list[str]]  # a question, and its distinct responses


def rewards(
    judge: JudgeCases, prompts: Sequence[Any], completions: Sequence[Any], columns: dict[str, Any], at_once: int
) -> list[float | None]:
    """A trainer may spread a group over its processes, so they pool their completions. Each must call this."""
    if len(completions) != len(prompts):
        raise UserError(f"there are {len(prompts)} prompts, but {len(completions)} completions")
    given = {name: column for name, column in columns.items() if name not in NOT_COLUMNS and not callable(column)}
    if unread := [name for name in given if CONTEXT.fullmatch(name) and name not in ("rubric", "reference")]:
        warnings.warn(f"the judge isn't shown {', '.join(unread)}: put it in the prompts, or in `rubric`", stacklevel=3)
    prompts = _per_row("prompts", prompts, len(prompts))
    completions = _per_row("completions", completions, len(prompts))
    lists = {name: _per_row(name, column, len(prompts)) for name, column in given.items()}
    rows = [{name: column[i] for name, column in lists.items()} for i in range(len(prompts))]
    pooled = ranks.all_gather([(ranks.rank(), *entry) for entry in zip(prompts, completions, rows, strict=True)])
    groups: dict[str, Group] = {}
    mine = []
    for rank, prompt, completion, row in pooled:
        try:
            text = "\n\n".join(turn.text for turn in turns_of(completion, ASSISTANT) if turn.role == ASSISTANT)
            case = _one_response(row | {"question": as_messages(turns_of(prompt))}, text)
            key = repr((case.history, case.question, case.rubric, case.reference, [*map(digest, case.images)]))
        except UnusableRow as reason:
            raise UserError(f"a completion can't be judged: {reason}") from None
        groups.setdefault(key, (case, []))[1].append(text)
        if rank == ranks.rank():
            mine.append((key, text))
    scored, problem = mean_scores(judge, [(case, _mixed(case, texts)) for case, texts in groups.values()], at_once)
    by_key = dict(zip(groups, scored, strict=True))
    found = [by_key[key].get(text) for key, text in mine]
    if found and callable(columns.get("log_metric")):
        columns["log_metric"]("judge/unscored", found.count(None) / len(found))
    if None in found:
        warnings.warn(f"{found.count(None)} of {len(found)} completions get a reward of None: {problem}", stacklevel=3)
    return found


def _per_row(name: str, column: Any, rows: int) -> list[Any]:
    """A column is any sequence with a value for each row. A single value is for all of them."""
    if isinstance(column, str | bytes | Mapping) or not isinstance(column, Iterable):
        return [column] * rows
    values = column.tolist() if hasattr(column, "tolist") else list(column)
    if not isinstance(values, list):  # a scalar of numpy's
        return [values] * rows
    if len(values) != rows:
        raise UserError(f"`{name}` has {len(values)} values for {rows} completions. Give one for each")
    return values


def best(judge: JudgeCases, row: dict[str, Any], responses: Sequence[str], at_once: int) -> int:
    """A knockout. The draw depends on the responses' texts, so the order given has no effect."""
    if isinstance(responses, str) or not len(responses) or at_once < 1:
        raise UserError("`best` needs a list of one response or more, and at_once of 1 or more")
    try:
        cases = [_one_response(row, response) for response in _per_row("responses", responses, len(responses))]
    except UnusableRow as reason:
        raise UserError(f"the case can't be judged: {reason}") from None
    texts = [case.responses[0] for case in cases]
    left = _mixed(cases[0], texts)
    while len(left) > 1:
        count = math.ceil(len(left) / at_once) if at_once > 1 else 1  # scores of single responses all compare
        heats = [left[start::count] for start in range(count)]
        played = [heat for heat in heats if len(heat) > 1]
        scored, problem = mean_scores(judge, [(cases[0], heat) for heat in played], at_once)
        if any(len(scores) < len(heat) for heat, scores in zip(played, scored, strict=True)):
            raise UserError(f"the best response can't be told: {problem}")
        winners = [max(heat, key=scores.__getitem__) for heat, scores in zip(played, scored, strict=True)]
        left = [heat[0] for heat in heats if len(heat) == 1] + winners
    return texts.index(left[0])


def mean_scores(judge: JudgeCases, groups: list[Group], at_once: int) -> tuple[list[dict[str, float]], str]:
    """Return each group's mean scores by response, and the cause of the last call that gave no verdict.

    The responses stand in a ring, and a call starts at each. So a group takes as many calls as it has responses.
    """
    if not 1 <= at_once <= len(LETTERS):
        raise UserError(f"at_once must be from 1 to {len(LETTERS)}")
    calls = [
        replace(case, id=number, responses=tuple((texts[start:] + texts[:start])[:at_once]))
        for number, (case, texts) in enumerate(groups)
        for start in range(len(texts))
    ]
    votes: list[dict[str, list[float]]] = [defaultdict(list) for _ in groups]
    problem = ""
    for call, verdict in zip(calls, judge(calls), strict=True):
        if verdict.scores is None:
            problem = verdict.error or f"the judge gave no verdict in its format. It wrote {excerpt(verdict.text)!r}"
        for text, score in zip(call.responses, verdict.scores or (), strict=False):
            votes[int(call.id)][text].append(score)
    lacking = 0
    for group, (_, texts) in zip(votes, groups, strict=True):
        lacking += sum(len(scores) < min(at_once, len(texts)) for scores in group.values())
    if lacking:
        warnings.warn(f"{lacking} responses were not scored in every position: {problem}", stacklevel=4)
    return [{text: fmean(scores) for text, scores in group.items()} for group in votes], problem


def _one_response(row: dict[str, Any], response: str) -> Case:
    """The trainer's other columns stay in the row, so that a picture or a video in one of them is noticed."""
    row = row | {"responses": [response], **dict.fromkeys(["id", "ranking", "response", "prompt", "completion"])}
    return case_from_row(row, 0, Path(), "the prompt")


def _mixed(case: Case, texts: Iterable[str]) -> list[str]:
    return sorted(set(texts), key=lambda text: ranks.seed_for(case.question, text))
