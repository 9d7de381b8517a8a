"""Verdicts as JSON Lines, or as a table for a spreadsheet, each beside its row's own columns."""

import csv
import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, TextIO

from pj.case import Case
from pj.data.layouts import as_number
from pj.inference.verdicts import Verdict

FIELDS, AVERAGED = ("id", "scores", "ranking", "winner", "text"), ("agreement", "votes")
SEPARATORS = {".csv": ",", ".tsv": "\t"}


def verdict_writer(file: TextIO, suffix: str, cases: Sequence[Case], is_averaged: bool) -> Callable[[Verdict], None]:
    """Writes a table's header at once. A column whose name the verdict uses, such as a label, becomes row_NAME."""
    fields = FIELDS + AVERAGED * is_averaged
    separator = SEPARATORS.get(suffix.lower())
    score_columns = [f"score_{i + 1}" for i in range(max(case.size for case in cases))] if separator else []
    columns = dict.fromkeys(key for case in cases for key in case.row if key != "id")
    names = {key: _unused(str(key), {*fields, *score_columns}, set(columns)) for key in columns}
    header = [*fields[:4], *score_columns, *names.values(), *fields[4:]]
    table = csv.writer(file, delimiter=separator or ",")
    if separator:
        file.write("\ufeff")  # or Excel would take it for an older encoding
        table.writerow(map(_cell, header))

    def write(verdict: Verdict) -> None:
        line = {name: getattr(verdict, name) for name in fields} | dict(
            zip(score_columns, verdict.scores or (), strict=False)
        )
        line |= {"votes": [*map(asdict, verdict.votes)]} if is_averaged else {}
        line |= {names[key]: _without_nan(value) for key, value in verdict.row.items() if key != "id"}
        if separator:
            table.writerow(_cell(line.get(name)) for name in header)
        else:
            file.write(json.dumps(line, default=str) + "\n")
        file.flush()

    return write


def _unused(name: str, reserved: set[str], others: set[str]) -> str:
    return _unused(f"row_{name}", reserved | others, others) if name in reserved else name


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_without_nan, value)]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _cell(value: Any) -> str:
    """A spreadsheet would run text that begins like a formula, so that gets an apostrophe in front."""
    is_nested = isinstance(value, list | tuple | dict)
    text = json.dumps(value, ensure_ascii=False, default=str) if is_nested else "" if value is None else str(value)
    text = text.encode(errors="replace").decode()  # a model's text may hold half a surrogate pair
    return f"'{text}" if re.match(r"\s*[=+\-@]|[\t\r]", text) and as_number(text) is None else text
