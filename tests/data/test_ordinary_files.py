"""Files as people and their programs save them give what clean ones give, or a message that names the cause."""

import io
import json
import re

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from support import noise, write_lines

from pj.builders.ppjd.sources import read_drafts
from pj.data.files import read_rows
from pj.data.rows import read_cases
from pj.images import load_image
from pj.runtime.errors import UserError

QUESTION = 'كم, "三"?\u2028Élan;\nwhy'
QUOTED = '"كم, ""三""?\u2028Élan;\nwhy"'
ROW = {"id": 7, "images": ["img/a.png"], "question": QUESTION, "responses": ["4", "2.5", "NA"], "ranking": "BAC"}
LINE = json.dumps(ROW, ensure_ascii=False)
COLUMNS = ["id", "image", "question", "response_1", "response_2", "response_3", "ranking"]
CELLS = ["7", "img/a.png", QUOTED, "4", "2.5", "NA", "BAC"]


def table(columns=COLUMNS, cells=CELLS, separator=","):
    return "".join(separator.join(line) + "\n" for line in (columns, cells, cells))


def lines(**changes):
    return 2 * (json.dumps(ROW | changes) + "\n")


SAVED = {
    "plain.jsonl": f"{LINE}\n{LINE}",
    "blank lines.jsonl": f"\n{LINE}\n \t\n\n{LINE}\n\n",
    "joined.jsonl": f"{LINE}\n\ufeff{LINE}\n",
    "typed.jsonl": lines(id=7, images="img\\a.png", responses=[4, 2.5, "NA"], ranking=" b > a > c"),
    "from pandas.jsonl": lines(answer=float("nan"), completion=float("nan")),
    "comments.jsonl": 2 * ('{"comment": "one", "comment": "two", ' + LINE[1:] + "\n"),
    "lines.json": lines(ranking="B, A, C"),
    "indented.JSON": "\n" + json.dumps([ROW, ROW], indent=2, ensure_ascii=False),
    "commas.csv": table(),
    "spaced.csv": table(separator=", "),
    "semicolons.csv": table(separator=";"),
    "tabs.csv": table(separator="\t"),
    "tabs.tsv": table(separator="\t"),
    "pipes.csv": table(separator="|"),
    "excel.csv": "sep=;\n;;;;;;\n" + table(separator=";") + ";;;;;;\n\n",
    "titled.csv": "My cases, spring\nExported: 2026-03-01,,,,,,\n\n" + table(),
    "from pandas.csv": table(["", *COLUMNS], ["0", "7.0", *CELLS[1:]]),
    "reordered.csv": table(COLUMNS[::-1], CELLS[::-1]),
    "spare columns.csv": table([*COLUMNS, "response_4", "notes", ""], [*CELLS, "", "fine", ""]),
    "typed.csv": table(
        ["ID", "Image 1", " Question ", "Response 1", "response2", "RESPONSE-03", "Ranking"],
        ["7", ".\\img\\a.png ", *CELLS[2:6], "b > a > c"],
    ),
    "lists.csv": table(
        ["id", "images", "question", "responses", "ranking"],
        ["7", '"[""img/a.png""]"', QUOTED, '"[4, 2.5, ""NA""]"', "BAC"],
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_cases(name, tmp_path):
    expected = (7, QUESTION, ("4", "2.5", "NA"), (tmp_path / "img/a.png",), "BAC", None)
    for encoding in ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]:
        for newline in ["\n", "\r\n", "\r"]:
            (tmp_path / name).write_text(SAVED[name], encoding, newline=newline)
            cases, skipped = read_cases(str(tmp_path / name), "train")
            assert [(c.id, c.question, c.responses, c.images, c.ranking, c.answer) for c in cases] == [expected] * 2
            assert not skipped


@pytest.mark.parametrize("writer", [pa.ipc.new_stream, pa.ipc.new_file])  # that of `datasets`, and that of pandas
def test_both_arrow_formats_give_the_same_cases(writer, tmp_path):
    rows = pa.Table.from_pylist([ROW | {"id": number} for number in range(5)])
    with writer(tmp_path / "a.arrow", rows.schema) as file:
        file.write_table(rows, max_chunksize=2)
    cases, skipped = read_cases(str(tmp_path / "a.arrow"), "train")
    assert [(case.id, case.question) for case in cases] == [(number, QUESTION) for number in range(5)] and not skipped


def test_a_tables_cells_stay_as_typed_and_its_columns_count_as_numbers(tmp_path):
    responses = ("007", "1.10", "1e3", " padded ", "null", "[1]", "=1+1", "TRUE", "1,5", "tenth")
    columns = sorted(f"response_{i}" for i in range(1, 11))  # puts 10 before 2
    cells = [responses[int(column.partition("_")[2]) - 1] for column in columns]
    (tmp_path / "a.csv").write_text(table(["id", "question", *columns], ["007", "Q", *cells], ";"))
    assert {(case.id, case.responses) for case in read_cases(str(tmp_path / "a.csv"), "train")[0]} == {
        ("007", responses)
    }


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "question,response_1;response_2\nQ,a;b", "one kind of separator"),
        ("a.csv", "My cases\nQ", "needs a header"),
        ("a.csv", "question,response_1,Response 1\nQ,a,b", "two columns named 'response_1'"),
        ("a.csv", "question,response_1,response_3\nQ,a,b", "response_2 is empty"),
        ("a.tsv", 'question\tresponse_1\tresponse_2\nQ\t"It is 5\tb\nQ\tabout 6"\tc', "a quote joins 2 lines"),
        ("a.csv", "question,response,response_1\nQ,a,b", "both `response` and `response_1`"),
        ("a.csv", 'question,response\nQ,a\nQ,"b\nQ,c\nQ,"d"', "from line 3, .*unclosed or stray quote"),
        ("a.csv", "question,response\nCafé,a", "not UTF-8 at .*Caf.*cp1252"),
        ("a.json", '[\n{"a": 1}\n{"a": 2}]', "line 3 is not valid JSON"),
        ("a.json", "[{}]\n[{}]", "line 2 is not valid JSON"),
    ],
)
def test_a_file_in_doubt_is_refused_with_the_cause(name, text, message, tmp_path):
    (tmp_path / name).write_text(text, "cp1252")
    with pytest.raises(UserError, match=f"(?s){name}.*{message}"):
        read_cases(str(tmp_path / name), "train")


def assert_only_these_are_skipped(path, reasons, first_line):
    cases, skipped = read_cases(str(path), "train")
    assert len(cases) == 1 and len(skipped) == len(reasons)
    for line, (row, reason) in enumerate(zip(skipped, reasons, strict=True), first_line):
        assert re.fullmatch(f"{re.escape(str(path))}, line {line}: .*{reason}.*", str(row))


def test_a_table_row_in_doubt_is_listed_with_its_line(tmp_path):
    header = "question,response_1,response_2,img,"
    bad = {
        "6 cells, but the header has 5": "Red, or blue?,a,b,,",
        "2 cells, but the header has 5": "Q,a",
        "response_1 is empty": "Q,,b,,",
        "column without a name": "Q,a,b,,c",
        "repeats the header": header,
        "`img` seems to hold": "Q,a,b,a.png,",
    }
    (tmp_path / "a.csv").write_text("\n".join(["", header, '"Two\nlines",a,b,,', *bad.values()]))
    assert_only_these_are_skipped(tmp_path / "a.csv", bad, first_line=5)


def test_a_json_row_in_doubt_is_listed_with_its_line(tmp_path):
    bad = {
        "'ranking' is there twice": '"ranking": "AB", "ranking": "BA"',
        "best first": '"ranking": "a < b"',
        "`img_path` seems to hold": '"img_path": "a.png"',
        "`file` seems to hold": '"file": "a.JPG"',
        "`extra` seems to hold": '"extra": {"shot": "data:image/png;base64,AA"}',
        "`videos` seems": '"image": "a.png", "videos": ["a"]',
        "`clip` seems": '"clip": "a.mp4"',
        "`img` seems to hold": '"images": null, "image": "", "img": "a.png"',
        "both `image` and `image_2`": '"image": "a.png", "image_2": "b.png"',
        "a path from the file's folder": r'"image": "C:\\img\\a.png"',
        "not valid JSON.*backslash twice": r'"image": "img\a.png"',
        "no single backslash": r'"image": "img\new.png"',
    }
    fields = ['"images": [], "image_path": "left out on purpose.png"', *bad.values()]
    (tmp_path / "a.jsonl").write_text("".join(f'{{"question": "Q", "responses": [1, 2], {f}}}\n' for f in fields))
    assert_only_these_are_skipped(tmp_path / "a.jsonl", bad, first_line=2)


@pytest.mark.parametrize("column", ["images", "image", "image_path", "file_name", "filename"])
def test_a_picture_is_read_under_each_of_its_names(column, tmp_path):
    (tmp_path / "a.png").touch()
    row = {"question": "Q", "responses": ["a", "b"], column: "a.png"}
    [case], _ = read_cases(str(write_lines(tmp_path / "a.jsonl", [row])), "train")
    assert case.images == (tmp_path / "a.png",)


def test_a_backslash_that_is_part_of_a_files_name_stays(tmp_path):
    (tmp_path / "a\\b.png").touch()
    [case], _ = read_cases(str(write_lines(tmp_path / "a.jsonl", [ROW | {"images": ["a\\b.png"]}])), "train")
    assert case.images == (tmp_path / "a\\b.png",)


def test_a_folders_table_is_read_only_where_it_has_no_other_data(tmp_path):
    (tmp_path / "train.csv").write_text("question,response\nFrom the table,a")
    assert read_cases(str(tmp_path), "train")[0][0].question == "From the table"
    write_lines(tmp_path / "train.jsonl", [ROW])
    assert [case.question for case in read_cases(str(tmp_path), "train")[0]] == [QUESTION]


def test_the_builder_reads_a_table(tmp_path):
    (tmp_path / "a.csv").write_text('image;question;options;response;answer\na.png;Q;["x", "y"];It is y.;B')
    [draft] = read_drafts(str(tmp_path / "a.csv"), None, seed=0)
    assert (draft.question, draft.responses, draft.answer) == ("Q\n(A) x\n(B) y", ["It is y."], "B")
    assert (draft.images, draft.dropped) == ((tmp_path / "a.png",), None)


def reloaded(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return np.asarray(load_image(buffer.getvalue()))


STORED_AS = {  # by EXIF orientation, as the standard places the upright picture's first row and column
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: a.swapaxes(0, 1)[::-1],
    7: lambda a: a.swapaxes(0, 1)[::-1, ::-1],
    8: lambda a: a.swapaxes(0, 1)[:, ::-1],
}


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_every_exif_orientation_comes_upright(kind):
    upright, exif = np.asarray(noise(3, 2)).repeat(8, 0).repeat(8, 1), Image.Exif()  # JPEG keeps flat blocks
    options = {"quality": 100, "subsampling": 0} if kind == "JPEG" else {"lossless": True}
    for exif[0x0112], store in STORED_AS.items():
        pixels = reloaded(Image.fromarray(store(upright)), kind, exif=exif, **options)
        np.testing.assert_allclose(pixels, upright.astype(int), atol=2 if kind == "JPEG" else 0)


GREY = np.arange(256, dtype=np.uint8).reshape(16, 16)
COLOURS = np.dstack([GREY, GREY.T, 255 - GREY])


def palette():
    image = Image.frombytes("P", (16, 16), GREY.tobytes())
    image.putpalette(COLOURS.tobytes())
    return image


def test_colour_pictures_keep_their_colours():
    cmyk = Image.frombytes("CMYK", (16, 16), np.dstack([255 - COLOURS, 0 * GREY]).tobytes())
    for image, kind in [(cmyk, "TIFF"), (palette(), "PNG"), (palette(), "GIF"), (Image.fromarray(COLOURS), "WEBP")]:
        np.testing.assert_array_equal(reloaded(image, kind, lossless=True), COLOURS, kind)


def test_transparency_lies_on_white():
    opacity = GREY[..., None] / 255
    expected, rgba = COLOURS * opacity + 255 * (1 - opacity), Image.fromarray(np.dstack([COLOURS, GREY]))
    for pixels in [
        reloaded(rgba, "PNG"),
        reloaded(rgba, "WEBP", lossless=True),
        reloaded(palette(), "PNG", transparency=GREY.tobytes()),
    ]:
        np.testing.assert_allclose(pixels, expected, atol=1)
    deep = reloaded(Image.fromarray(GREY.astype("<u2") * 257), "PNG", transparency=100 * 257)
    np.testing.assert_array_equal(deep[..., 0], np.where(GREY == 100, 255, GREY))


@pytest.mark.parametrize(
    ("dtype", "white", "kind"),
    [
        *[("<u2", 65535, "PNG"), ("<u2", 65535, "PPM"), ("<u2", 65535, "TIFF"), (">u2", 65535, "TIFF")],
        *[("<i4", 65535, "TIFF"), ("<i4", 255, "TIFF"), ("<f4", 255, "TIFF"), ("<f4", 1, "TIFF")],
        *[("<f4", 10, "TIFF"), ("<f4", 1000, "TIFF"), ("<i4", 4095, "TIFF"), ("<i4", 2**31 - 1, "TIFF")],
    ],
)
def test_deep_grey_keeps_every_shade(dtype, white, kind):
    image = Image.fromarray((GREY * (white / 255)).astype(dtype))
    np.testing.assert_array_equal(reloaded(image, kind), np.dstack([GREY] * 3))


@pytest.mark.parametrize(("dtype", "white"), [("<f4", 1), ("<f4", 255), ("<i4", 255), ("<i4", 65535)])
def test_one_value_past_white_darkens_nothing(dtype, white):
    values = GREY * (white / 255)
    values[-1, -1] *= 1.2
    np.testing.assert_array_equal(reloaded(Image.fromarray(values.round(6).astype(dtype)), "TIFF")[..., 0], GREY)


def test_a_dark_picture_of_known_depth_stays_dark():
    for kind in ("PNG", "PPM"):
        np.testing.assert_array_equal(
            reloaded(Image.fromarray((GREY // 32).astype("<u2") * 257), kind)[..., 0], GREY // 32
        )


@pytest.mark.parametrize("title", ["Question," + "a long sentence " * 10, "Rated by Ann, Bo, Cy"])
def test_a_title_with_commas_is_not_the_header(title, tmp_path):
    (tmp_path / "a.csv").write_text(f"{title}\nprompt,response_gpt,response_claude\nQ,a,b\n")
    [(_, row)] = read_rows(tmp_path / "a.csv")
    assert row == {"prompt": "Q", "response_gpt": "a", "response_claude": "b"}
