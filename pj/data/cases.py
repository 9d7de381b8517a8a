"""Other views of a case, for evaluation and for rewards on pairs; and the record of a row that gave no case."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pj.case import HEADING, Case
from pj.data.rankings import ranking_from
from pj.reward import LETTERS
from pj.runtime.errors import UnusableRow, UserError


def untied(case: Case) -> Case:
    """Give the case a ranking, by keeping only the first of responses that tie. Unchanged if all of them do."""
    if len(set(case.places)) < 2:
        return case
    kept = case.select(sorted(map(case.places.index, set(case.places))))
    return replace(kept, ranking=ranking_from([-place for place in kept.places]), places=())


def only_the_best(case: Case, count: int | None) -> Case:
    """Keep so many of the best responses, or all for None. A finished prompt can't be cut down."""
    if count is None or case.messages or case.size <= count or case.ranking is None:
        return case
    return case.select([LETTERS.index(letter) for letter in case.ranking[:count]])


def split_prompt(case: Case) -> Case:
    """Split a finished prompt (`messages`) at its headings into a question and responses."""
    if not case.messages:
        return case
    user = "\n".join(text for role, text in case.messages if role == "user")
    question, *responses = HEADING.split(user.replace("<image>", "", len(case.images)))
    if "[Question]" not in question or len(responses) != case.size or not responses:
        raise UnusableRow("its finished prompt lacks the [Question] heading, or one heading for each response")
    return replace(
        case,
        question=question.partition("[Question]")[2].strip("\n"),
        responses=tuple(response.strip("\n") for response in responses),
        system=next((text for role, text in case.messages if role == "system"), None),
        messages=(),
    )


@dataclass(frozen=True)
class Skipped:
    where: str
    reason: str

    def __str__(self) -> str:
        return f"{self.where}: {self.reason}"


def require_usable(
    source: str, usable: int, skipped: Sequence[Skipped], page: str = "docs/data.md", hint: str = ""
) -> None:
    if not usable:
        reasons = "".join(f"\n  {row}" for row in skipped[:5])
        raise UserError(
            f"{source}: none of its {len(skipped)} rows is usable. {page} has the layouts{reasons}\n{hint}".rstrip()
        )
