"""Read the rows of an Excel workbook's one table. Other sheets may hold notes, but not more cases."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from python_calamine import CalamineError, CalamineWorkbook

from pj.data.text_rows import MAX_TITLE_LINES, filled, is_header, named_rows

Line = tuple[int, list[str]]  # the row's number in the sheet, and its cells


def workbook_rows(path: Path, columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    try:
        with ZipFile(path) as archive:
            if any(name.startswith("xl/media/") for name in archive.namelist()):
                raise ValueError("pictures are pasted into it, and can't be read. Remove them, and name their files")
        book = CalamineWorkbook.from_path(path)
        sheets = {name: _lines(book.get_sheet_by_name(name).to_python(False)) for name in book.sheet_names}
    except (BadZipFile, CalamineError) as error:
        raise ValueError(f"it is not a workbook ({error})") from None
    tables = {name: _from_header(lines, columns) for name, lines in sheets.items()}
    tables = {name: lines for name, lines in (tables if any(tables.values()) else sheets).items() if lines}
    if len(tables) != 1:
        raise ValueError(f"it has tables in the sheets {', '.join(tables)}; keep one" if tables else "it is empty")
    [((_, header), *records)] = tables.values()
    yield from ((place.replace("line", "row"), row) for place, row in named_rows(header, iter(records)))


def _lines(rows: list[list[Any]]) -> list[Line]:
    """List the rows that aren't blank, as text. A sheet stores 3 as 3.0."""
    texts = [[str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    return [(number, cells) for number, cells in enumerate(texts, 1) if filled(cells)]


def _from_header(lines: list[Line], columns: Collection[str]) -> list[Line]:
    """Cut off any titles above the header. Empty if no row names a known column."""
    rows = [cells for _, cells in lines[: MAX_TITLE_LINES + 1]]
    for i, cells in enumerate(rows):
        if is_header(cells, rows[:i], columns):
            return lines[i:]
    return []
