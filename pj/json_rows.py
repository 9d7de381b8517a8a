"""The rows of JSON Lines or of a JSON array, holding only one row's text at a time."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any, AnyStr

from pj import limits
from pj.errors import UnusableRow, first_line

CHUNK = 2**20
SPACE = re.compile(r"\s*")
AFTER_ROW = re.compile(r"\s*([,\]])")
SINGLE_KEYS = ("id", "question", "responses", "ranking", "images", "image", "answer", "completion", "prompt", "chosen")


def json_rows(file: IO[str]) -> Iterator[tuple[str, Any]]:
    is_array = file.read(CHUNK).lstrip().startswith("[")
    file.seek(0)
    if is_array:
        yield from ((f"row {number}", parse_row(text)) for number, text in enumerate(_array_rows(file)))
        return
    for number, line in enumerate(bounded_lines(file), 1):
        line = line.removeprefix("\ufeff")  # files that were joined keep their byte-order marks
        if line.strip() or len(line) > limits.ROW_SIZE:
            yield f"line {number}", parse_row(line)


def bounded_lines(file: IO[AnyStr]) -> Iterator[AnyStr]:
    """Of an oversize line, only enough to tell that it is one."""
    while line := file.readline(limits.ROW_SIZE + 2):
        piece = line
        while piece and piece[-1:] not in ("\n", b"\n"):
            piece = file.readline(CHUNK)
        yield line


def parse_row(text: str | bytes) -> Any:
    """Its value, or else an UnusableRow that says why it has none."""
    if len(text) > limits.ROW_SIZE:
        return UnusableRow(f"it is over the limit of {limits.ROW_SIZE:,} characters; give its images as paths")
    try:
        return json.loads(text, object_pairs_hook=_unambiguous)
    except UnusableRow as reason:
        return reason.with_traceback(None)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else first_line(error)
        remedy = "write each backslash twice" if "escape" in cause else "write one whole case per line, or one array"
        return UnusableRow(f"the line is not valid JSON ({cause}); {remedy}")


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """json alone would keep the last of two values in silence. Keys such as "comment" may repeat."""
    row = dict(pairs)
    for key, value in pairs:
        if key in SINGLE_KEYS and row[key] is not value and row[key] != value:
            raise UnusableRow(f"the key {key!r} is there twice, with different values; keep one")
    return row


def _array_rows(file: IO[str]) -> Iterator[str]:
    """A fault raises ValueError, since nothing tells where the next row would begin."""
    text, decoder, lines_before = file.read(CHUNK), json.JSONDecoder(), 0
    start, last_mark = text.index("[") + 1, "["
    while last_mark != "]":
        start = SPACE.match(text, start).end()  # type: ignore[union-attr]
        is_empty = last_mark == "[" and text.startswith("]", start)
        try:
            end = start if is_empty else decoder.raw_decode(text, start)[1]
            if not (after := AFTER_ROW.match(text, end)):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, end)
        except json.JSONDecodeError as error:  # most often, the rest of the row is still to be read
            held, fault = len(text) - start, f"line {lines_before + error.lineno} is not valid JSON ({error.msg})"
            if held > limits.ROW_SIZE:
                raise ValueError(f"a row is over the limit of {limits.ROW_SIZE:,} characters, or {fault}") from None
            if not (more := file.read(min(held, limits.ROW_SIZE - held) + CHUNK)):
                raise ValueError(fault) from None
            lines_before += text.count("\n", 0, start)
            text, start = text[start:] + more, 0
        else:
            if not is_empty:
                yield text[start:end]
            start, last_mark = after.end(), after[1]
    if text[start:].strip() or any(line.strip() for line in bounded_lines(file)):
        raise ValueError("more follows the ] that closes its array")
