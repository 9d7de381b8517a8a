"""Excel workbooks, written by another library than the one that reads them."""

import openpyxl
import pytest
from PIL import Image

from pj import UserError
from pj.data.rows import read_cases

TABLE = [["ID", "Question", "Response 1", "Response 2", "Ranking"], [7, "How many?", 3, 2.5, "A"], [8, "Why?", "1.0"]]


def write(path, **sheets):
    book = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return str(path)


@pytest.mark.parametrize(
    "sheets",
    [
        {"cases": TABLE},
        {"notes": [["Made in March"]], "cases": [["Results"], ["Exported:", "2026"], [], *TABLE, []], "empty": []},
        {"cases": [[], *([None, None, *row] for row in TABLE)]},
    ],
)
def test_a_workbook_gives_its_tables_cases(sheets, tmp_path):
    cases, skipped = read_cases(write(tmp_path / "a.xlsx", **sheets), "judging")
    found = [(case.id, case.question, case.responses, case.ranking) for case in cases]
    assert found == [(7, "How many?", ("3", "2.5"), "AB"), (8, "Why?", ("1.0",), None)] and not skipped


def test_a_second_table_or_a_pasted_picture_is_never_ignored(tmp_path):
    with pytest.raises(UserError, match="sheets one, two"):
        read_cases(write(tmp_path / "a.xlsx", one=TABLE, two=TABLE), "judging")
    book = openpyxl.load_workbook(write(tmp_path / "b.xlsx", one=TABLE))
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    book["one"].add_image(openpyxl.drawing.image.Image(tmp_path / "a.png"), "F2")
    book.save(tmp_path / "b.xlsx")
    with pytest.raises(UserError, match="pictures"):
        read_cases(str(tmp_path / "b.xlsx"), "judging")
