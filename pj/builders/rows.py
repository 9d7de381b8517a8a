"""Read a source's row into a draft."""

import re
from collections.abc import Callable
from typing import Any

from pj.builders.draft import D
from pj.data.files import as_object, is_unicode
from pj.data.layouts import SYNONYMS, Row, first
from pj.reward import LETTERS
from pj.runtime.errors import UnusableRow

IMAGE_MARK = re.compile(r"^(?:Image-\d+: )?<image>\s*|\s*<image>$", re.MULTILINE)


def from_row(draft: D, row: Any, fill: Callable[..., None], *arguments: Any) -> D:
    """Call `fill(draft, row, *arguments)`, with the row's keys in lower case. A bad row drops the draft."""
    try:
        fill(draft, {key.lower(): value for key, value in as_object(row).items()}, *arguments)
    except UnusableRow as error:
        draft.dropped = UnusableRow("the row can't be read", error.reason)
    return draft


def without_empty(row: Row) -> Row:
    return {key: value for key, value in row.items() if value not in ("", [])}


def require_unicode(text: str) -> None:
    if not is_unicode(text):
        raise UnusableRow("it contains a lone surrogate, which is not valid Unicode")


def with_options(question: str, cells: Row) -> str:
    """Add a line for each option. They are a list of texts, lettered or not, or {letter: text}."""
    lines = [IMAGE_MARK.sub("", question)]
    options = first(cells, SYNONYMS["options"])
    if isinstance(options, list):
        options = dict(zip(LETTERS, options, strict=False))
    if isinstance(options, dict):
        for letter, text in options.items():
            if text != letter:
                lines.append(text if re.match(r"\(?[A-J][.):] ", str(text)) else f"({letter}) {text}")
    return "\n".join(lines)
