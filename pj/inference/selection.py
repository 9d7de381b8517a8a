"""Judging more responses than fit in a prompt: a reward for each of a group, or the best of them.

The judge sees a few at once, as it did in training, and sees each of them in every position.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

from pj.case import Case
from pj.data.conversations import turns_of
from pj.data.rows import RowReader
from pj.images import digest
from pj.inference.verdicts import Verdict
from pj.ranking import LETTERS
from pj.runtime import ranks
from pj.runtime.errors import UnusableRow, UserError, excerpt

NOT_COLUMNS = {"completion_ids", "environments", "trainer_state", "id", "ranking", "responses", "completion"}

JudgeCases = Callable[..., Iterable[Verdict]]


def rewards(
    judge: JudgeCases, prompts: Sequence[Any], completions: Sequence[Any], columns: dict[str, Any], at_once: int
) -> list[float | None]:
    """A trainer may spread a group over its processes, so they pool their completions. Each must call this."""
    given = {name: column for name, column in columns.items() if name not in NOT_COLUMNS and not callable(column)}
    given |= {"question": prompts, "response": completions}
    lists = {name: _per_row(name, column, len(prompts)) for name, column in given.items()}
    rows = [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]
    groups: dict[str, list[Case]] = defaultdict(list)
    mine = []
    for rank, row in ranks.all_gather([(ranks.rank(), row) for row in rows]):
        case = _case_of(row, row.pop("response"))
        key = repr((case.history, case.question, case.rubric, case.reference, [*map(digest, case.images)]))
        groups[key].append(case)
        mine += [(key, case.responses[0])] if rank == ranks.rank() else []
    scored, problem = mean_scores(judge, [_together(cases) for cases in groups.values()], at_once)
    by_key = dict(zip(groups, scored, strict=True))
    found = [by_key[key].get(text) for key, text in mine]
    if found and callable(columns.get("log_metric")):
        columns["log_metric"]("judge/unscored", found.count(None) / len(found))
    if None in found:
        warnings.warn(f"{found.count(None)} of {len(found)} completions get a reward of None: {problem}", stacklevel=3)
    return found


def best(judge: JudgeCases, row: dict[str, Any], responses: list[str], at_once: int, options: dict[str, Any]) -> int:
    """Play a knockout. The draw depends on the responses' texts, so the order given has no effect."""
    if isinstance(responses, str) or not len(responses) or at_once < 1:
        raise UserError("`best` needs a list of one response or more, and at_once of 1 or more")
    cases = [_case_of(row, response) for response in responses]
    left = _together(cases).responses
    while len(left) > 1:
        count = math.ceil(len(left) / at_once) if at_once > 1 else 1  # scores of single responses all compare
        heats = [left[start::count] for start in range(count)]
        played = [replace(cases[0], responses=heat) for heat in heats if len(heat) > 1]
        scored, problem = mean_scores(partial(judge, **options), played, at_once)
        if sum(map(len, scored)) < sum(case.size for case in played):
            raise UserError(f"the best response can't be told: {problem}")
        winners = [max(case.responses, key=scores.__getitem__) for case, scores in zip(played, scored, strict=True)]
        left = (*(heat[0] for heat in heats if len(heat) == 1), *winners)
    return [case.responses for case in cases].index(left)


def mean_scores(judge: JudgeCases, groups: list[Case], at_once: int) -> tuple[list[dict[str, float]], str]:
    """Return each group's mean scores by response, and the cause of the last call that gave no verdict.

    The responses stand in a ring, and a call starts at each. So a group takes as many calls as it has responses.
    """
    if not 1 <= at_once <= len(LETTERS):
        raise UserError(f"at_once must be from 1 to {len(LETTERS)}")
    calls = [
        replace(case, id=number, responses=(case.responses[start:] + case.responses[:start])[:at_once])
        for number, case in enumerate(groups)
        for start in range(case.size)
    ]
    votes: list[dict[str, list[float]]] = [defaultdict(list) for _ in groups]
    problem = ""
    for call, verdict in zip(calls, judge(calls, shuffle=False), strict=True):
        if verdict.scores is None:
            problem = verdict.error or f"the judge gave no verdict in its format. It wrote {excerpt(verdict.text)!r}"
        for text, score in zip(call.responses, verdict.scores or (), strict=False):
            votes[int(call.id)][text].append(score)
    if problem:
        warnings.warn(f"some responses were not scored in every position: {problem}", stacklevel=4)
    return [{text: fmean(scores) for text, scores in group.items()} for group in votes], problem


def listed(values: Any) -> Any:
    """Turn any sequence, such as numpy's or a `datasets` column, into a list. A single value stays as it is."""
    if hasattr(values, "tolist") and getattr(values, "ndim", 1) <= 1:
        return values.tolist()
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping) else values


def _per_row(name: str, column: Any, rows: int) -> list[Any]:
    values = listed(column)
    if not isinstance(values, list):
        return [values] * rows
    if len(values) != rows:
        raise UserError(f"`{name}` has {len(values)} values for {rows} prompts. Give one for each")
    return values


def _case_of(row: dict[str, Any], response: Any) -> Case:
    """The trainer's other columns stay in the row, so that a picture in one of them is noticed."""
    try:
        text = "\n\n".join(turn.text for turn in turns_of(response, "assistant"))
        return RowReader().case(row | {"responses": [text]})
    except UnusableRow as reason:
        raise UserError(f"the case can't be judged: {reason}") from None


def _together(cases: list[Case]) -> Case:
    """Put the distinct responses to one question into one case, in an order that their texts decide."""
    texts = {case.responses[0] for case in cases}
    return replace(cases[0], responses=tuple(sorted(texts, key=lambda text: ranks.seed_for(cases[0].question, text))))
