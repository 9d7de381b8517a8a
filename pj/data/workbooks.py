"""The rows of an Excel workbook's one table."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from python_calamine import CalamineError, CalamineWorkbook

from pj.data.text_rows import MAX_TITLE_LINES, filled, is_header, named_rows

Line = tuple[int, list[str]]  # the row's number in the sheet, and its cells


def workbook_rows(path: Path, columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Other sheets may hold notes, but not more cases."""
    try:
        with ZipFile(path) as archive:
            if any(name.startswith("xl/media/") for name in archive.namelist()):
                raise ValueError("pictures are pasted into it, and can't be read. Remove them, and name their files")
        book = CalamineWorkbook.from_path(path)
        sheets = {name: _lines(book.get_sheet_by_name(name).to_python(False)) for name in book.sheet_names}
    except (BadZipFile, CalamineError) as error:
        raise ValueError(f"it is not a workbook ({error})") from None
    tables = {name: table for name, lines in sheets.items() if (table := _from_header(lines, columns))}
    tables = tables or {name: lines for name, lines in sheets.items() if lines}
    if len(tables) != 1:
        raise ValueError(f"it has tables in the sheets {', '.join(tables)}; keep one" if tables else "it is empty")
    [((_, header), *records)] = tables.values()
    yield from ((place.replace("line", "row"), row) for place, row in named_rows(header, iter(records)))


def _lines(rows: list[list[Any]]) -> list[Line]:
    """A sheet stores 3 as 3.0."""
    texts = [[str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    return [(number, cells) for number, cells in enumerate(texts, 1) if filled(cells)]


def _from_header(lines: list[Line], columns: Collection[str]) -> list[Line]:
    """Without any titles above it. Empty if no row names a known column."""
    rows = [cells for _, cells in lines[: MAX_TITLE_LINES + 1]]
    return next(
        (lines[i:] for i, cells in enumerate(rows) if filled(cells) > 1 and is_header(cells, rows[:i], columns)), []
    )
