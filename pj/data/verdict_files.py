"""sample.py's output: each verdict beside its row's own columns, as JSON Lines or a table. It can be read as data."""

import csv
import io
import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from PIL import Image

from pj import migrate
from pj.case import Case, EarlierVerdict
from pj.data.cells import Row, TableRow, as_number, column_name
from pj.images import ImageSource, digest, file_content
from pj.ranking import as_letters, places_of, winner_of
from pj.runtime.errors import UnusableRow
from pj.runtime.storage import require_known_format, writing

FORMAT = 3
SEPARATORS = {".csv": ",", ".tsv": "\t"}
JUDGES_FIELDS = ("scores", "ranking", "winner", "text", "shown")
RESERVED = re.compile(rf"{'|'.join(JUDGES_FIELDS)}|confidence|agreement|votes|score_\d+")
FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")  # a spreadsheet would run text that begins so, unless ' is put in front


def verdict_writer(
    file: IO[str], path: Path | None, cases: Sequence[Case], extras: Sequence[str], reading: Row
) -> Callable[[Case, Row], None]:
    """Return a function that writes a case with its verdict's fields. `reading` says how the rows were read."""
    separator = SEPARATORS.get(path.suffix.lower()) if path else None
    names = {key: str(key) for case in cases for key in case.row if key != "id"}
    for key in names:  # a label called `ranking` becomes row_ranking
        name = column_name(key) if separator else str(key)
        if RESERVED.fullmatch(name) or name == "id":
            while name == column_name(key) or name in names.values():
                name = f"row_{name}"
            names[key] = name
    score_columns = [f"score_{i + 1}" for i in range(max(case.size for case in cases))] if separator else []
    header = ["id", "scores", "ranking", "winner", *score_columns, *names.values(), "text", *extras, "shown"]
    table = csv.writer(file, delimiter=separator or ",")
    if separator:
        file.write("\ufeff")  # or Excel would assume an older encoding
        table.writerow(map(as_cell, header))

    def write(case: Case, verdict: Row) -> None:
        line = {name: verdict[name] for name in ("id", "scores", "ranking", "winner", "text", *extras)}
        line |= dict(zip(score_columns, verdict["scores"] or (), strict=False))
        line |= {names[key]: cell for key, cell in case.row.items() if key != "id"}
        images = [_image_name(image, path) for image in case.images]
        line["shown"] = {"format": FORMAT, "order": verdict["order"], "images": images, **reading}
        line = json.loads(json.dumps(line, default=str), parse_constant=lambda not_finite: None)
        if separator:
            table.writerow(as_cell(line.get(name)) for name in header)
        else:
            print(json.dumps(line), file=file)
        file.flush()

    return write


def split_verdict(line: Row, where: str) -> tuple[Row, Row, EarlierVerdict | None]:
    """Return the row as sample.py read it, its `shown`, and the verdict. Any other row is returned as it is."""
    is_table = isinstance(line, TableRow)
    cells = line
    if is_table:
        cells = {column_name(key) if RESERVED.search(column_name(key)) else key: line[key] for key in line}
        cells = {key: cell[1:] if cell[:1] == "'" and FORMULA.match(cell[1:]) else cell for key, cell in cells.items()}
    shown = _from_cell(cells.get("shown"))
    shown = shown if isinstance(shown, dict) and "order" in shown else {}
    if not shown and not ("scores" in cells and ("row_ranking" in cells or {"ranking", "winner"} <= cells.keys())):
        return line, {}, None
    votes = _from_cell(cells.get("votes"))
    try:
        require_known_format(where, shown.get("format", 1), FORMAT)
        scores = [float(score) for score in _from_cell(cells.get("scores")) or ()] or None
        order = shown.get("order") or migrate.averaged_order(votes)
        derived = {"ranking": as_letters(places_of(scores or ())), "winner": winner_of(scores or ())}
    except (ValueError, TypeError, LookupError):
        raise UnusableRow("it has a verdict's fields, but its `scores` or `shown` are damaged") from None
    written = {key: str(cells[key]).strip().upper() for key in derived if cells.get(key) is not None}
    edits = [cells[key] for key, text in written.items() if "scores" in cells and text not in ("", derived[key])]
    if edits:
        cells = migrate.verdict_line(cells, shown, edits[0]) or {}
        if not cells:
            raise UnusableRow(
                "its `ranking` or `winner` doesn't follow from its `scores`: put a label in `row_ranking`"
            )

    row = {key: cell for key, cell in cells.items() if key not in JUDGES_FIELDS}
    renamed = {match[2]: key for key in sorted(row, key=len) if (match := re.fullmatch(r"(row_)+(\w+)", key))}
    for name, key in renamed.items():  # of row_ranking and row_row_ranking, the longer was renamed last
        if RESERVED.fullmatch(name):
            row[name] = row.pop(key)
    if is_table or shown.get("table"):
        row = TableRow({key: cell if isinstance(cell, str) else as_cell(cell) for key, cell in row.items()})
    return row, shown, EarlierVerdict(str(cells.get("text") or ""), scores, order, shown, votes)


def _image_name(image: ImageSource, path: Path | None) -> str | None:
    """Name an image relative to the file of verdicts. An embedded one is saved beside it, unless that is stdout."""
    if not isinstance(image, Path):
        if not path:
            return None
        content = file_content(image)
        image = Path(f"{path}.images", f"{digest(image)[:32]}.{str(Image.open(io.BytesIO(content)).format).lower()}")
        with writing(image):
            image.parent.mkdir(exist_ok=True)
            image.write_bytes(content)
    absolute = image.parent.resolve() / image.name
    return os.path.relpath(absolute, path.parent.resolve()) if path else str(absolute)


def as_cell(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else "" if value is None else value
    text = str(text).encode(errors="replace").decode()  # a model's text may hold half a surrogate pair
    return f"'{text}" if FORMULA.match(text) and as_number(text) is None else text


def _from_cell(cell: Any) -> Any:
    with suppress(ValueError):
        return json.loads(cell or "null") if isinstance(cell, str) else cell
    return cell
