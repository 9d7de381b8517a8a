"""A Draft is a row on its way to being a triplet. A check that it fails drops it, with the reason."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pj.case import Case
from pj.data.cells import SYNONYMS, Row, as_text, filled_cells, take
from pj.data.files import as_object
from pj.data.rows import CONTEXT_COLUMNS, RowReader
from pj.images import ImageSource
from pj.ranking import LETTERS
from pj.runtime.errors import UnusableRow

ANSWER_COLUMNS = ("answer_gt", "ground_truth", "answer")
OPTION_COLUMNS = (*SYNONYMS["options"], *LETTERS.lower())
CASE_COLUMNS = ("source", *SYNONYMS["question"], *SYNONYMS["images"], *OPTION_COLUMNS, *CONTEXT_COLUMNS)


@dataclass
class Draft:
    where: str  # file and line
    source: str
    id: str = ""
    question: str = ""
    images: tuple[ImageSource, ...] = ()
    responses: list[str] = field(default_factory=list)  # r_c, and then r_p and r_pr
    answer: str = ""  # the true one, if it is known
    subject: str = ""  # a digest of its images
    split: str = ""
    changed_facts: list[str] = field(default_factory=list)
    dropped: UnusableRow | None = None

    # From labels
    accepted: list[str] = field(default_factory=list)  # a key for each correct answer, with `answer`'s first

    # From a generator
    is_human_scored: bool = False  # so r_c needs no confirming
    facts: list[str] = field(default_factory=list)
    generator: str = ""
    paraphrased_by: list[str | None] = field(default_factory=lambda: [None] * 3)


def kept(drafts: Iterable[Draft]) -> list[Draft]:
    return [draft for draft in drafts if not draft.dropped]


def apply(check: Callable[..., None], drafts: Iterable[Draft], *arguments: Any) -> None:
    """Call `check(draft, *arguments)` on each draft that is left, and drop those for which it raises."""
    for draft in kept(drafts):
        try:
            check(draft, *arguments)
        except UnusableRow as error:
            draft.dropped = error.with_traceback(None)  # its frames would keep a decoded image in memory


def from_row(where: str, source: str, row: Any, fill: Callable[..., None], *arguments: Any) -> Draft:
    """Make a draft by calling `fill(draft, cells, *arguments)`."""
    draft = Draft(where, source)
    try:
        cells = {name: cell for name, cell in filled_cells(as_object(row)).items() if cell not in ("", [])}
        fill(draft, cells, *arguments)
    except UnusableRow as error:
        draft.dropped = UnusableRow("the row can't be read", error.reason)
    return draft


def read_case(draft: Draft, cells: Row, folder: Path, **fields: Any) -> Case:
    """Read the row as a case with these `fields`, and give the draft its name, question and images."""
    name = take(cells, "id")
    case = RowReader().case({key: cells[key] for key in CASE_COLUMNS if key in cells} | fields, folder=folder)
    if not case.images:
        raise UnusableRow("it has no `image`")
    draft.source = case.source or draft.source
    draft.id = f"{draft.source}-{draft.where.split()[-1]}" if name is None else as_text(name, "`id`")
    draft.question = case.question
    draft.images = case.images
    return case
