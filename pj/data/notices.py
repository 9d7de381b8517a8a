"""What a user is told about a source's usable rows: text that the judge won't see, and labels that are a model's."""

import re
from collections import Counter

from pj.case import Case
from pj.data.conversations import MARK
from pj.data.images import leaves, looks_like_image
from pj.data.layouts import Row, is_filled
from pj.runtime.errors import warn

ROWS_SEARCHED = 500  # for unread text. A column that matters is filled in some of them
CONTEXT = re.compile(r"(?i)input|context|passage|hint|options|choices|system(_prompt)?|rubrics?|references?|criteria")
BUILDERS_NOTES = ("labelled", "origin", "facts", "changed_facts")
PROSE = re.compile(r"([^\W\d_]{1,30}[,.]? ){3}[^\W\d_]|[^\x00-\u2e7f]{4}")  # four words, or a script without spaces
WORD = re.compile(r"[^\W\d_]{2,}")
STRUCTURE = {"role", "content", "user", "assistant", "system", "human", "gpt", "from", "value", "type", "text", "image"}


class Notices:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.unread: dict[str, None] = {}  # columns, in their order

    def add(self, cells: Row, case: Case) -> None:
        self.counts["rows"] += 1
        if case.verdict:
            self.counts["labelled by a model"] += case.verdict.is_label
            self.counts["maybe blind"] += not (case.images or case.verdict.knows_images)
        elif self.counts["rows"] <= ROWS_SEARCHED and not case.messages:
            self.unread |= dict.fromkeys(_unread_columns(cells, case))

    def tell(self, source: str) -> None:
        if self.unread:
            warn(
                f"{source}: the judge isn't shown the text in {', '.join(self.unread):.300}. "
                "If it needs any of that, name it in --columns, or add it to the question in a `columns` function"
            )
        if count := self.counts["labelled by a model"]:
            warn(f"{source}: {count} rows have no label of their own, so their labels are a model's verdicts")
        if count := self.counts["maybe blind"]:
            warn(
                f"{source}: {count} verdicts have no image, and their format didn't keep embedded ones. "
                "If they had any, run their sample.py command again: its saved replies are reused"
            )


def _unread_columns(cells: Row, case: Case) -> list[str]:
    """Find prose whose words are mostly not in the case, which works for any layout, and context that isn't shown."""
    shown = "\n".join(text for text in leaves([case.question, case.history, case.rubric, case.reference]) if text)
    fields = [case.question, case.responses, case.history, case.rubric, case.reference, case.completion]
    read = STRUCTURE | _words([*fields, case.answer, case.caption, case.source, str(case.id)])
    unread = []
    for key, cell in cells.items():
        texts = [str(text).replace(MARK, "").strip() for text in leaves(cell) if is_filled(text)]
        words = _words([text for text in texts if PROSE.search(text[:1000]) and not looks_like_image(text)])
        is_lost = any(text not in shown and text not in case.responses for text in texts)
        is_guide = str(key).lower() in ("rubric", "reference") and getattr(case, str(key).lower())  # maybe as JSON
        is_lost_context = CONTEXT.fullmatch(str(key)) and is_lost and not is_guide
        if is_lost_context or (len(words - read) > len(words) / 2 and key not in BUILDERS_NOTES):
            unread.append(str(key))
    return unread


def _words(texts: object) -> set[str]:
    return {word.lower() for text in leaves(texts) if isinstance(text, str) for word in WORD.findall(text)}
