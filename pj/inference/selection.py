"""Judging more responses than fit in a prompt: a reward for each of a group, or the best of them.

The judge sees a few at once, as it did in training, and sees each of them in every position.
"""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations, product
from statistics import fmean
from typing import Any

from pj.case import Case
from pj.data.conversations import turns_of
from pj.data.rows import RowReader
from pj.data.verdict_format import rescaled
from pj.images import digest
from pj.inference.verdicts import Verdict
from pj.ranking import LETTERS
from pj.runtime import ranks
from pj.runtime.errors import UnusableRow, UserError, excerpt

NOT_COLUMNS = {"completion_ids", "environments", "trainer_state", "id", "ranking", "responses", "completion"}

Scores = dict[str, float]  # by the response's text


@dataclass
class Scorer:
    judge: Callable[..., Iterable[Verdict]]
    at_once: int  # the most responses in a call
    trained_size: int  # a smaller group is filled to this size with repeats
    problem: str = ""  # why the last call that gave no verdict gave none

    def scores(self, groups: list[Case]) -> list[Scores]:
        """Put each group's responses in a ring, and show each pattern of offsets starting from each of them.

        So every two meet, and a judge that goes by position gives all the same score.
        """
        if not 1 <= self.at_once <= len(LETTERS):
            raise UserError(f"at_once must be from 1 to {len(LETTERS)}")
        calls = []
        for number, case in enumerate(groups):
            size = min(self.at_once, max(case.size, self.trained_size))
            for offsets, start in product(_patterns(case.size, size), range(case.size)):
                shown = tuple(case.responses[(start + offset) % case.size] for offset in offsets)
                calls.append(replace(case, id=number, responses=shown))
        votes: list[list[list[tuple[str, float]]]] = [[] for _ in groups]
        for call, verdict in zip(calls, self.judge(calls, shuffle=False), strict=True):
            if verdict.scores:
                votes[int(call.id)].append(list(zip(call.responses, verdict.scores, strict=True)))
            else:
                self.problem = verdict.error or f"the judge gave no verdict. It wrote {excerpt(verdict.text)!r}"
        return list(map(_combined, votes))


def _patterns(count: int, size: int) -> list[list[int]]:
    """Choose sets of `size` offsets in a ring of `count`, among which every distance occurs."""
    if size == 1 or count <= size:
        return [list(range(size))]

    def distances(offsets: list[int]) -> set[int]:
        return {(first - second) % count for first, second in permutations(offsets, 2)}

    patterns = []
    missing = set(range(1, count))
    while missing:
        offsets = [0]
        while len(offsets) < size:
            longer = ([*offsets, offset] for offset in range(count) if offset not in offsets)
            offsets = max(longer, key=lambda candidate: len(distances(candidate) & missing))
        missing -= distances(offsets)
        patterns.append(offsets)
    return patterns


def _combined(votes: list[list[tuple[str, float]]]) -> Scores:
    """Give each response its mean over the positions, or no score if it lacks one of them.

    A judge that only ranks gives lower scores in stronger company, so the means may contradict who beat whom.
    Then the responses are spread over the means' range by their wins.
    """
    by_position: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    margins: Counter[tuple[str, str]] = Counter()
    for vote in votes:
        for position, (text, score) in enumerate(vote):
            by_position[text][position].append(score)
        for (text, score), (other, other_score) in permutations(vote, 2):
            margins[text, other] += (score > other_score) - (score < other_score)
    means = {text: fmean(map(fmean, seen.values())) for text, seen in by_position.items() if len(seen) == len(votes[0])}
    wins = {text: sum((margins[text, other] > 0) - (margins[text, other] < 0) for other in means) for text in means}
    is_balanced = len({len(scores) for seen in by_position.values() for scores in seen.values()}) == 1
    if not is_balanced or all(means[a] > means[b] for a, b in permutations(means, 2) if wins[a] > wins[b]):
        return means
    ends = min(wins.values()), max(wins.values())
    return {text: rescaled(wins[text], ends, (min(means.values()), max(means.values()))) for text in means}


def rewards(
    scorer: Scorer, prompts: Sequence[Any], completions: Sequence[Any], columns: dict[str, Any]
) -> tuple[list[float | None], bool]:
    """Return the rewards, and whether the judge has failed to give any process one.

    A trainer may spread a group over its processes, so they pool their completions. Each must call this.
    """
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
    scored = scorer.scores([_together(cases) for cases in groups.values()])
    by_key = dict(zip(groups, scored, strict=True))
    found = [by_key[key].get(text) for key, text in mine]
    if found and callable(columns.get("log_metric")):
        columns["log_metric"]("judge/unscored", found.count(None) / len(found))
    if None in found:
        message = f"{found.count(None)} of {len(found)} completions get a reward of None: {scorer.problem}"
        warnings.warn(message, stacklevel=3)
    return found, bool(scored) and not any(scored)


def best(scorer: Scorer, row: dict[str, Any], responses: list[str]) -> int:
    """Play a knockout. The draw depends on the responses' texts, so the order given has no effect."""
    if isinstance(responses, str) or not len(responses):
        raise UserError("`best` needs a list of one response or more")
    cases = [_case_of(row, response) for response in responses]
    everyone = left = _together(cases).responses
    full_size = min(scorer.at_once, scorer.trained_size)
    while len(left) > 1:
        count = math.ceil(len(left) / scorer.at_once) if scorer.at_once > 1 else 1  # single scores all compare
        heats = [left[start::count] for start in range(count)]
        byes = [heat[0] for heat in heats if len(heat) == 1]
        heats = [heat for heat in heats if len(heat) > 1]
        # A small heat is filled with other responses, which can't win it.
        filled = [tuple(dict.fromkeys(heat + everyone))[: max(len(heat), full_size)] for heat in heats]
        scored = scorer.scores([replace(cases[0], responses=heat) for heat in filled])
        if any(set(heat) - scores.keys() for heat, scores in zip(heats, scored, strict=True)):
            raise UserError(f"the best response can't be told: {scorer.problem}")
        left = (*byes, *(max(heat, key=scores.__getitem__) for heat, scores in zip(heats, scored, strict=True)))
    return [case.responses for case in cases].index(left)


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
        case = RowReader().case(row | {"responses": [text]})
        for image in case.images:
            digest(image)  # raises if the file is missing
        return case
    except UnusableRow as reason:
        raise UserError(f"the case can't be judged: {reason}") from None


def _together(cases: list[Case]) -> Case:
    """Put the distinct responses to one question into one case, in an order that their texts decide."""
    texts = {case.responses[0] for case in cases}
    return replace(cases[0], responses=tuple(sorted(texts, key=lambda text: ranks.seed_for(cases[0].question, text))))
