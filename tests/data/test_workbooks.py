"""Excel workbooks, written by another library than the one that reads them."""

import openpyxl
import pytest
from PIL import Image
from support import launch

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
    assert found == [(7, "How many?", ("3", "2.5"), "AB"), (8, "Why?", ("1.0",), "")] and not skipped


def test_a_second_table_or_a_pasted_picture_is_never_ignored(tmp_path):
    with pytest.raises(UserError, match="sheets one, two"):
        read_cases(write(tmp_path / "a.xlsx", one=TABLE, two=TABLE), "judging")
    book = openpyxl.load_workbook(write(tmp_path / "b.xlsx", one=TABLE))
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    book["one"].add_image(openpyxl.drawing.image.Image(tmp_path / "a.png"), "F2")
    book.save(tmp_path / "b.xlsx")
    with pytest.raises(UserError, match="pictures"):
        read_cases(str(tmp_path / "b.xlsx"), "judging")


def test_merged_cells_give_their_value_and_broken_ones_skip_their_rows(tmp_path):
    book = openpyxl.Workbook()
    rows = [
        ["Title"],
        ["question", "image", "response_1", "response_2", "response_length"],
        ["Q", "a.png", "a", "b", "#N/A"],
    ]
    rows += [["Q", None, "a", "b", "=1+1"]] * 2
    rows += [["Q", "#N/A", "a", "b"], ["Q", '="a"&".png"', "a", "b"], ["Q", "b.png", "a", "#DIV/0!"], ["Section two"]]
    for row in rows:
        book.active.append(row)
    book.active.merge_cells("A1:E1")
    book.active.merge_cells("B3:B5")
    book.active.merge_cells("A9:E9")
    book.save(tmp_path / "a.xlsx")
    cases, skipped = read_cases(str(tmp_path / "a.xlsx"), "judging")
    assert [image.name for case in cases for image in case.images] == ["a.png"] * 3 and len(cases) == 3
    assert [(row.where[-5:], row.reason.partition(":")[0]) for row in skipped[:3]] == [
        ("row 6", "its `image` holds the error #N/A"),
        ("row 7", "its `image` holds a formula with no value"),
        ("row 8", "its `responses` holds the error #DIV/0!"),
    ]


def test_a_stray_cell_far_away_is_refused_within_a_cap_on_memory_and_time(tmp_path):
    book = openpyxl.load_workbook(write(tmp_path / "a.xlsx", cases=TABLE, notes=[]))
    book["notes"]["ZZ200000"] = "x"
    book.save(tmp_path / "a.xlsx")
    code = "from resource import *\nsetrlimit(RLIMIT_DATA, (2**29, 2**29))\nsetrlimit(RLIMIT_CPU, (20, 20))\n"
    code += f"from pj.data.rows import read_cases\nread_cases({str(tmp_path / 'a.xlsx')!r}, 'train')"
    assert "sheet notes reaches row 200,000 and column 702" in launch("-c", code, check=False).stderr
