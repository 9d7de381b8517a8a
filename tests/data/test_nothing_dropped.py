"""All that a row gives reaches the judge, or the user is told."""

import base64
import csv
import io
import json
import random

import datasets
import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scripted import serving, verdict
from support import evaluated, noise, read_lines, run_script, write_lines

import sample
from pj import Judge, UserError
from pj.case import SYSTEM_MESSAGES, chat_messages
from pj.data.rows import read_cases
from pj.images import load_image

PAIR = {"question": "Q", "chosen": "a", "rejected": "b"}


def read(folder, rows, columns=None):
    return read_cases(str(write_lines(folder / "rows.jsonl", rows)), "train", columns=columns)


def png(seed):
    noise(8, 8, seed).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def data_uri(seed):
    return f"data:image/png;base64,{base64.b64encode(png(seed)).decode()}"


def own_function(row):
    return {"question": row["q"], "responses": [row["x"], row["y"]], "rubric": row.get("rubric")}


LAYOUTS = {  # (question, first response, second) -> a row; and its --columns
    "ours": (lambda q, a, b: {"question": q, "responses": [a, b]}, None),
    "numbered": (lambda q, a, b: {"question": q, "response_1": a, "response_2": b}, None),
    "chosen": (lambda q, a, b: {"prompt": q, "chosen": a, "rejected": b}, None),
    "swift": (
        lambda q, a, b: {
            "messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}],
            "rejected_response": b,
        },
        None,
    ),
    "rlhf-v": (lambda q, a, b: {"text": json.dumps({"question": q, "chosen": a, "rejected": b})}, None),
    "named": (lambda q, a, b: {"q": q, "x": a, "y": b}, "question=q responses=x,y"),
    "named picture": (lambda q, a, b: {"q": q, "x": a, "y": b}, "question=q responses=x,y images=pic"),
    "function": (lambda q, a, b: {"q": q, "x": a, "y": b}, own_function),
}
ENDINGS = ["plain", "a, b", '"so"', "三" * 1100, "<b>"]
PICTURE_COLUMNS = ["image_path", "file_name", "pic", "photo", "img_url", "figure"]


def save(path, rows):
    names = list(dict.fromkeys(name for row in rows for name in row))
    cells = [[json.dumps(c) if isinstance(c := row.get(name), list) else c for name in names] for row in rows]
    whole = [{name: row.get(name) for name in names} for row in rows]
    if path.suffix == ".jsonl":
        write_lines(path, rows)
    elif path.suffix == ".json":
        path.write_text(json.dumps(dict(enumerate(rows)) if path.stem == "keyed" else rows, indent=1))
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(whole), path)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for line in [names, *cells]:
            book.active.append(line)
        book.save(path)
    elif path.suffix:
        with path.open("w") as file:
            csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",").writerows([names, *cells])
    else:
        datasets.Dataset.from_list(whole).save_to_disk(path)


@pytest.mark.parametrize(
    "container", ["a.jsonl", "a.json", "keyed.json", "a.csv", "a.tsv", "a.xlsx", "a.parquet", "saved"]
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_picture_rubric_and_response_is_in_the_prompt_or_its_row_is_skipped(layout, container, tmp_path):
    rng, (make_row, columns) = random.Random(f"{layout} {container}"), LAYOUTS[layout]
    rows, given, usual = [], {}, rng.choice(["image", "images", "Image"])
    for i in range(24):
        texts = [f"{name} {i} {rng.choice(ENDINGS)}" for name in "QABR"]
        row = make_row(*texts[:3]) | ({"rubric": texts[3]} if i % 2 else {})
        (picture := tmp_path / f"{i}.png").write_bytes(png(i))
        has_picture = i == 1 or (i > 0 and rng.random() < 0.8)
        if has_picture:
            row["pic" if i == 1 else rng.choice([usual, usual, *PICTURE_COLUMNS])] = rng.choice(
                [str(picture), data_uri(i)]
            )
        rows.append(row)
        given[f"Q {i} "] = (texts if i % 2 else texts[:3], [noise(8, 8, i).tobytes()] * has_picture)
    save(tmp_path / container, rows)
    cases, skipped = read_cases(str(tmp_path / container), "train", columns=columns)
    assert len(cases) + len(skipped) == len(rows) and any(case.images for case in cases)
    for case in cases:
        [(texts, pictures)] = [own for start, own in given.items() if case.question.startswith(start)]
        parts = chat_messages(case, SYSTEM_MESSAGES)[-1]["content"]
        assert all(text in parts[-1]["text"] for text in texts) and len(parts) == 1 + len(pictures)
        assert [load_image(image).tobytes() for image in case.images] == pictures


def test_a_file_without_the_named_column_keeps_its_own(tmp_path):
    one = write_lines(tmp_path / "one.jsonl", [PAIR | {"pic": "1.png"}])
    two = write_lines(tmp_path / "two.jsonl", [PAIR | {"images": ["2.png"]}, PAIR | {"pic": None, "images": ["3.png"]}])
    cases, _ = read_cases([str(one), str(two)], "train", columns="question=question images=pic")
    assert [image.name for case in cases for image in case.images] == ["1.png", "2.png", "3.png"]


@pytest.mark.parametrize(
    ("extra", "shown"),
    [
        ({"input": "5, 3"}, "5, 3"),
        ({"context": ["It was", "a dark night"], "hint": "Night."}, "It was\na dark night\nNight."),
        ({"options": ["red", "B. blue"]}, "(A) red\nB. blue"),
        ({"A": "red", "B": 2, "C": None}, "(A) red\n(B) 2"),
    ],
)
def test_context_and_options_follow_the_question(extra, shown, tmp_path, capsys):
    [case], _ = read(tmp_path, [PAIR | extra])
    assert case.question == f"Q\n{shown}" and not capsys.readouterr().err


def test_every_unread_column_is_named_once_and_costs_nothing(tmp_path, capsys):
    mine = {"frame": "formal", "scores": [1, 2], "winner": "x", "上下文": 7}
    cases, skipped = read(tmp_path, [PAIR] * 600 + [PAIR | mine] * 2)
    said = capsys.readouterr().err
    assert len(cases) == 602 and not skipped and all(said.count(name) == 1 for name in mine)


@pytest.mark.parametrize("mark", ["<image>", "<image 1>", "<image1>", "<img>door.png</img>"])
def test_a_question_that_marks_a_picture_needs_one(mark, tmp_path):
    row = PAIR | {"question": f"What is {mark}?"}
    [case], [skipped] = read(tmp_path, [row, row | {"images": []}])
    assert "marks a picture" in skipped.reason and case.question == row["question"]


def test_a_long_column_without_spaces_stays_in_the_row_and_only_pictures_leave(tmp_path):
    picture = {"type": "image_url", "image_url": {"url": data_uri(0)}}
    question = [{"role": "user", "content": [picture, {"type": "text", "text": "Q"}]}]
    [case], _ = read(
        tmp_path, [PAIR | {"question": question, "notes": "三" * 2000, "image": picture["image_url"]["url"]}]
    )
    assert case.row["notes"] == "三" * 2000 and "base64" not in str(case.row) and "'Q'" in str(case.row["question"])


@pytest.mark.parametrize("wrap", [tuple, np.array, lambda values: datasets.Dataset.from_dict({"a": values})["a"]])
def test_a_rewards_columns_may_be_any_sequence_or_one_value(wrap, tmp_path):
    (image := tmp_path / "a.png").write_bytes(png(0))
    with serving(lambda asked: verdict(*[5] * len(asked.responses))) as (endpoint, log):
        judge = Judge("j", endpoint=endpoint)
        judge.reward(["P", "Q"], ["a", "b"], image=wrap([str(image)] * 2), rubric=wrap(["Mine", "Mine"]))
        judge.reward(["P", "Q"], ["a", "b"], image=noise(8, 8), rubric="Mine")
        assert [(len(asked.images), "Mine" in asked.text) for asked in log] == [(1, True)] * 4
        with pytest.raises(UserError, match="`image` has 1 values for 2"):
            judge.reward(["P", "Q"], ["a", "b"], image=wrap([str(image)]))
        assert judge.best("Q", wrap(["a", "b"])) in (0, 1) and judge.rank("Q", np.array(["a", "b"])).scores == [5, 5]
        assert judge.reward([], [], log_metric=print) == []


@pytest.mark.parametrize(
    ("label", "best"), [("model_a", "a"), ("response_b", "b"), ("A", "a"), ("b > a", "b"), ("tie", None)]
)
def test_a_labels_letter_means_the_column_of_that_letter(label, best, tmp_path):
    row = {"question": "Q", "response_a": "a", "response_b": "b", "winner": label}
    row |= {"a_text": "a", "b_text": "b"}
    for order in ("response_a,response_b", "response_b,response_a", "b_text,a_text"):
        [case], _ = read(tmp_path, [row], f"responses={order} ranking=winner")
        assert case.responses[case.places.index(0)] == best if best else case.ranking == "C"


@pytest.mark.parametrize("order", ["Old,new,rival", "rival,Old,new"])
def test_a_ranking_by_names_holds_in_any_order_of_the_columns(order, tmp_path):
    row = {"question": "Q", "Old": "o", "new": "n", "rival": "r"}
    rows = [row | {"ranking": label} for label in ("New>old = rival", "rival, new, Old", "new > old > other")]
    cases, [skipped] = read(tmp_path, rows, f"responses={order}")
    places = [dict(zip(case.responses, case.places, strict=True)) for case in cases]
    assert places == [{"n": 0, "o": 1, "r": 1}, {"r": 0, "n": 1, "o": 2}]
    assert "'new > old > other'" in str(skipped) and "number" not in str(skipped)


@pytest.mark.parametrize(
    "row",
    [
        {
            "chosen": "\n\nHuman: Hi\n\nAssistant: Yes?\n\nHuman: Q\n\nAssistant: It is 4",
            "rejected": "\n\nHuman: Hi\n\nAssistant: Yes?\n\nHuman: Q\n\nAssistant: It is 5",
        },
        {
            f"{kind}_messages": [
                {"role": role, "content": [{"type": "text", "value": text}]}
                for role, text in [("user", "Hi"), ("assistant", "Yes?"), ("user", "Q"), ("assistant", f"It is {n}")]
            ]
            for kind, n in [("chosen", 4), ("rejected", 5)]
        },
    ],
)
def test_whole_dialogues_share_their_start(row, tmp_path):
    [case], _ = read(tmp_path, [row])
    assert (case.history, case.question) == ((("user", "Hi"), ("assistant", "Yes?")), "Q")
    assert (case.responses, case.ranking) == (("It is 4", "It is 5"), "AB")


@pytest.mark.parametrize(
    ("row", "columns", "cause"),
    [
        ({"q": "Q", "a": "1", "b": "2", "label": 2}, "question=q responses=a,b ranking=label", "can't be guessed"),
        ({"data": {"query": "Q"}, "a": "1", "b": "2", "label": 2}, None, "Its columns are data, a, b, label"),
    ],
)
def test_what_cannot_be_guessed_is_refused_with_a_function_to_copy(row, columns, cause, tmp_path):
    with pytest.raises(UserError, match=cause) as refusal:
        read(tmp_path, [row], columns)
    (tmp_path / "mine.py").write_text("def columns" + str(refusal.value).partition("def columns")[2])
    good = {"data": {"query": "Q"}, "a": "1", "b": "2", "label": 2}
    assert read(tmp_path, [good], str(tmp_path / "mine.py"))[0][0].ranking == "BA"
    with pytest.raises(UserError, match=r"(?s)function, on .*line 2.*KeyError: '0'"):
        read(tmp_path, [good, good | {"label": 0}], str(tmp_path / "mine.py"))


def test_a_file_of_verdicts_or_a_run_never_starts_the_function_that_read_it(tmp_path, capsys):
    (script := tmp_path / "mine.py").write_text(
        "def columns(row):\n    return {'question': row['q'], 'responses': ['a']}"
    )
    with serving(lambda asked: verdict(5)) as (endpoint, _):
        flags = ["--ckpt", "j", "--endpoint", endpoint, "--out", tmp_path / "out.jsonl", "--columns", script]
        run_script(sample, *flags, "--data", write_lines(tmp_path / "rows.jsonl", [{"q": "Q"}]))
    with pytest.raises(UserError, match="none of its 1 rows"):
        read_cases(str(tmp_path / "out.jsonl"), "train")
    assert read_cases(str(tmp_path / "out.jsonl"), "train", columns=str(script))[0][0].rating == 5


def test_a_function_cannot_lose_the_picture_by_naming_a_file_in_a_text(tmp_path):
    def columns(row):
        return {"question": row["q"], "responses": ["logo.png"], "images": None}

    cases, _ = read(tmp_path, [{"q": "What is photo.jpg", "image": "x.png"}, {"q": "What is photo.jpg"}], columns)
    assert [[image.name for image in case.images] for case in cases] == [["x.png"], []]


@pytest.mark.parametrize(
    ("text", "message"), [('{"a": ROW, "a": {}}', "twice"), ('{\n "a": ROW,\n}', "is not valid JSON")]
)
def test_a_broken_object_of_rows_is_refused_whole(text, message, tmp_path):
    (tmp_path / "a.json").write_text(text.replace("ROW", json.dumps(PAIR)))
    with pytest.raises(UserError, match=message):
        read_cases(str(tmp_path / "a.json"), "train")


def write_parquet(folder, *names, row=PAIR):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.Table.from_pylist([row]), folder / f"{name}.parquet")
    return str(folder)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train-00000-of-00003", "train-00002-of-00003"], r"2 shards, whose names say \[3\]"),
        (["train-00000-of-00001", "train-00000-of-00002", "train-00001-of-00002"], r"say \[1, 2\]"),
    ],
)
def test_shards_must_be_one_whole_set(names, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_cases(write_parquet(tmp_path / "data", *names), "train")


def test_files_that_are_named_after_no_split_are_for_training(tmp_path):
    source = write_parquet(tmp_path, "Set_000", "Set_001")
    (tmp_path / "notes.json").write_text("{}")
    assert len(read_cases(source, "train")[0]) == 2
    with pytest.raises(UserError, match="no split 'validation"):
        read_cases(source, "validation")
    with pytest.raises(UserError, match=r"found heldout\.parquet, pairs\.parquet"):
        read_cases(write_parquet(tmp_path / "other", "pairs", "heldout"), "train")


def test_a_sets_pictures_may_lie_in_its_images_folder(tmp_path):
    source = write_parquet(tmp_path / "set", "data/test-00000-of-00001", row=PAIR | {"image": "mcq/1.png", "id": 1})
    (tmp_path / "set/images/mcq").mkdir(parents=True)
    (tmp_path / "set/images/mcq/1.png").write_bytes(png(0))
    with serving(lambda asked: verdict(5, 5)) as (endpoint, log):
        evaluated(tmp_path, "--ckpt", "j", "--endpoint", endpoint, "--bench", "mm-rlhf", "--data", source)
    assert [len(asked.images) for asked in log] == [1, 1] and read_lines(tmp_path / "out/judgments.jsonl")
