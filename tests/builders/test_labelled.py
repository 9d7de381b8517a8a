"""data/labelled.py, from class folders and short answers to cases that train.py takes."""

import csv
import json
import shutil
from collections import Counter
from pathlib import Path

import pyarrow.parquet
import pytest
from PIL import Image
from support import ROOT, Page, noise, read_lines, run_script, shared, small_config, write_class_folders, write_lines

import train
from data import labelled, ppjd
from pj.data.rows import read_cases
from pj.images import digest

SPLITS = ("train", "validation")


def built(source, out, *flags):
    question = ["--question", "What is it?"] if source.is_dir() else []
    run_script(labelled, "--source", source, "--out", out, *question, *flags)
    return json.loads((out / "summary.json").read_text()), *(read_lines(out / f"{split}.jsonl") for split in SPLITS)


def claims(case):
    return [response.rpartition("Answer: ")[2] for response in case["responses"]]


def photos_of(cases, out):
    return {(out / case["images"][0]).resolve() for case in cases}


def reasons(out):
    return {row["where"].rpartition("/")[2]: row["reason"] for row in read_lines(out / "dropped.jsonl")}


def write_rows(folder, questions_and_answers, **more):
    rows = []
    for i, (question, answer) in enumerate(questions_and_answers):
        noise(12, 12, seed=i).resize((96, 96)).save(folder / f"{i}.png")
        rows.append({"id": f"q{i}", "image": f"{i}.png", "question": question, "answer": answer} | more)
    return rows


@pytest.mark.parametrize(
    "sizes", [{"cat": 80, "dog": 12, "sea_lion": 8}, {"yes": 70, "no": 30}, {"cat": 100, "dog": 50}]
)
def test_the_order_is_true_and_no_rule_on_the_text_can_find_it(sizes, tmp_path):
    source, out = write_class_folders(tmp_path / "photos", sizes), tmp_path / "out"
    summary, training, validation = built(source, out)
    for cases in (training, validation):
        for case in cases:
            right, wrong, worse = claims(case)
            assert right == case["answer"] == (out / case["images"][0]).parent.name.replace("_", " ")
            assert len({right, wrong, worse}) == 3 and case["ranking"] == "ABC"
        texts = Counter(tuple(case["responses"]) for case in cases)
        assert all(texts[wrong, right, worse] == count for (right, wrong, worse), count in texts.items())
        assert len({case["id"] for case in cases}) == len(cases)
    assert photos_of(training, out).isdisjoint(photos_of(validation, out))
    assert photos_of(training + validation, out) == set(source.rglob("*.png"))
    held_out = Counter(path.parent.name for path in photos_of(validation, out))
    assert all(abs(held_out[name] - size / 5) < 1 for name, size in sizes.items())
    assert any("show an image again" in warning for warning in summary["warnings"])
    assert not any("the rule" in warning for warning in summary["warnings"])


def test_a_rare_class_still_gives_a_validation_split(tmp_path):
    summary, training, validation = built(write_class_folders(tmp_path / "p", {"cat": 30, "dog": 2}), tmp_path / "out")
    assert all({case["answer"] for case in cases} == {"cat", "dog"} for cases in (training, validation))
    assert any("validation cases show an image again" in text for text in summary["warnings"])


@pytest.mark.parametrize("names", [("train", "test"), ("seg_train", "seg_test"), ("Training Set", "Validation Set")])
def test_split_folders_never_become_classes(names, tmp_path, monkeypatch, capsys):
    sizes = {f"{split}/{name}": 3 for split in names for name in ("cat", "dog", "@eaDir")}
    source = write_class_folders(tmp_path / "photos", sizes | {f"{names[1]}/unknown": 1, "more": 0})
    noise(12, 12, seed=99).save(source / names[0] / "preview.jpg")
    (source / names[0] / "cat/phone.HEIC").write_text("")
    _, training, validation = built(source, tmp_path / "out", "--classes", "cat/", "dog/", "unknown")
    assert {case["answer"] for case in training} == {"cat", "dog"}
    assert {path.parent.parent.name for path in photos_of(validation, tmp_path / "out")} == {names[1]}
    assert "3 classes: " in capsys.readouterr().out
    assert {"phone.HEIC", "preview.jpg"} < reasons(tmp_path / "out").keys()

    monkeypatch.chdir(source / names[0])  # the same source by another name
    assert built(Path(".."), tmp_path / "out")[1] == training


def test_an_option_is_named_by_its_letter_or_its_text_and_never_guessed_from_a_number(tmp_path):
    given = ["(a)", "B.", "3", "B. 2", 1, "4", "A"]
    rows = write_rows(tmp_path, [(f"Question {i}?", answer) for i, answer in enumerate(given)], choices=["1", "2", "3"])
    rows[-1]["choices"] = "1; 2; 3"
    _, cases, _ = built(write_lines(tmp_path / "rows.jsonl", rows), tmp_path / "out", "--validation_share", 0)
    assert {case["id"][:2]: case["answer"] for case in cases} == {"q0": "A", "q1": "B", "q2": "C", "q3": "B"}
    details = [row["reason"] + row["detail"] for row in read_lines(tmp_path / "out/dropped.jsonl")]
    assert all(map(str.__contains__, details, ["give the letter", "none of its options", "no JSON list"]))
    assert len(details) == 3


@pytest.mark.parametrize(
    "cells", ['navy,"[""blue""]"', ',"[""navy"", ""blue""]"', ',"[{""answer"": ""navy""}, {""answer"": ""blue""}]"']
)
def test_an_accepted_answer_is_never_the_wrong_one(cells, tmp_path):
    write_rows(tmp_path, [("", "")] * 4)
    lines = ["file_name,answer,answers", f"0.png,{cells}", "1.png,blue,", "2.png,cr\u00e8me,", "3.png,cre\u0300me,"]
    (tmp_path / "rows.csv").write_text("\n".join(lines), "utf-8")
    for seed in range(4):
        flags = ["--question", "Colour?", "--validation_share", 0, "--seed", seed]
        _, cases, _ = built(tmp_path / "rows.csv", tmp_path / "out", *flags)
        assert {"navy", "blue"} < {case["answer"] for case in cases}
        assert all([claim[:2] for claim in claims(case)[:2]].count("cr") == 1 for case in cases)


def test_real_photos_pass_the_shortcut_check_and_keep_their_own_split(tmp_path):
    summary, training, validation = built(shared("photos"), tmp_path)
    assert [len(photos_of(cases, tmp_path)) for cases in (training, validation)] == [294, 100]
    assert {path.parent.parent.name for path in photos_of(validation, tmp_path)} == {"test"}
    assert all(abs(share - 1 / 3) < 0.08 for share in summary["text_only_rules"].values())
    assert not summary["warnings"] and any("LICENSE" in name for name in reasons(tmp_path))


def test_what_is_not_a_usable_photo_is_counted_and_named(tmp_path, capsys):
    source = write_class_folders(tmp_path / "photos", {"train": 6, "bus": 6, "<b>tram": 1, "boat": 0, ".cache": 1})
    for name in ("notes.txt", "bus/Thumbs.db", "bus/._0.png", "bus/cut.jpg"):
        (source / name).write_text("not a picture")
    shutil.copy(source / "bus/0.png", source / "bus/copy.PNG")
    shutil.copy(source / "bus/1.png", source / "train/also_a_bus.png")
    (source / "bus/more").mkdir()
    (source / "bus/5.png").rename(source / "bus/more/5.png")
    summary, training, validation = built(source, tmp_path / "out")
    assert {name: reason.partition(",")[0] for name, reason in reasons(tmp_path / "out").items()} == {
        **dict.fromkeys(["notes.txt", "Thumbs.db", "._0.png", "0.png"], "it is not a photo in a class folder"),
        **dict.fromkeys(["1.png", "also_a_bus.png"], "its image has two different answers"),
        "cut.jpg": "its image can't be read",
        "copy.PNG": "another row has the same image and question",
    }
    assert len(photos_of(training + validation, tmp_path / "out")) == 12 and sum(summary["dropped"].values()) == 8
    assert "<b>tram" in {case["answer"] for case in training} - {case["answer"] for case in validation}
    page = Page(tmp_path / "out/samples.html")
    assert "<b>tram (1)" in capsys.readouterr().out and "<b>tram" in page.text
    assert "b" not in page.tags and "model-labelled" not in page.text


def test_a_copy_of_a_held_out_photo_is_never_trained_on(tmp_path):
    sizes = {"Train/a": 4, "Train/b": 4, "test/a": 2, "test/b": 2, "test/c": 0, "extra/a": 1}
    source = write_class_folders(tmp_path / "photos", sizes)
    shutil.copy(source / "test/a/0.png", source / "Train/a/same.png")
    Image.open(source / "test/b/0.png").resize((200, 200)).save(source / "Train/b/resized.jpg", quality=95)
    _, training, validation = built(source, tmp_path / "out")
    assert reasons(tmp_path / "out").keys() == {"same.png", "resized.jpg", "0.png"}
    assert (len(training), len(validation)) == (8, 4)

    for path in list(source.glob("Train/*/?.png")):  # with no split given, copies go where their original does
        Image.open(path).resize((120, 120)).save(path.with_name(f"{path.stem}-large.png"))
    _, training, validation = built(source / "Train", tmp_path / "other", "--validation_share", 0.25)
    one, other = ({case["id"].split(".")[0].split("-")[0] for case in cases} for cases in (training, validation))
    assert one and other and one.isdisjoint(other)


def test_a_wrong_answer_is_of_the_right_ones_kind_and_never_another_spelling(tmp_path):
    asked = [(f"How many {thing} are there?", n) for thing, n in zip("wxyz", [2, "two", 2.0, "3"], strict=True)]
    asked += [("What colour is the car?", "red"), ("What colour is the van?", ["navy", "blue"])]
    asked += [("What colour is the hat?", "Blue"), ("Is it raining?", True), ("Does it fly?", "No")]
    asked += [("Pick one.\n(A) up\n(B) down", "down"), ("Which way?\n(A) left\n(B) right", "A")]
    given_away = [("A cat or a dog?", "cat"), *[("What is the sky like?", "clear")] * 3, ("Who is this?", "Ada")]
    source = write_lines(tmp_path / "rows.jsonl", write_rows(tmp_path, asked + given_away))
    summary, cases, _ = built(source, tmp_path / "out", "--validation_share", 0)
    pairs = {frozenset(claims(case)[:2]) for case in cases}
    expected = [("2", "3"), ("two", "3"), ("2.0", "3"), ("red", "navy"), ("red", "Blue"), ("yes", "No"), ("B", "A")]
    assert pairs == set(map(frozenset, expected))
    assert summary["dropped"] == {
        "its question gives its answer away": 4,
        "no like question in its split has another answer": 1,
    }
    assert any("another question's" in warning for warning in summary["warnings"])


def test_every_kind_of_file_gives_the_same_cases_and_an_images_questions_stay_together(tmp_path):
    rows = write_rows(tmp_path, [("Colour?", "red" if i % 2 else "blue") for i in range(10)])
    rows += [row | {"id": f"r{i}", "question": "Again?"} for i, row in enumerate(rows)]
    with (tmp_path / "rows.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([[key.title() for key in rows[0]], *(row.values() for row in rows)])
    embedded = [row | {"image": {"bytes": (tmp_path / row["image"]).read_bytes()}} for row in rows]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(embedded), tmp_path / "rows.parquet")
    results = []
    for source in (write_lines(tmp_path / "rows.jsonl", rows), tmp_path / "rows.csv", tmp_path / "rows.parquet"):
        built(source, out := tmp_path / source.suffix[1:])
        splits = [read_cases(str(out), split)[0] for split in SPLITS]
        results.append([[(case.id, case.responses, digest(case.images[0])) for case in cases] for cases in splits])
    training, validation = results[0]
    assert results[0] == results[1] == results[2] and (len(training), len(validation)) == (16, 4)
    assert {image for *_, image in training}.isdisjoint(image for *_, image in validation)


def test_a_rebuild_repeats_and_train_py_takes_it_after_a_move(models, tmp_path):
    source, out = write_class_folders(tmp_path / "here/photos", {"a": 5, "b": 5, "c": 5}), tmp_path / "here/out"
    first = built(source, out)
    assert built(source, out, "--seed", 1)[1] != first[1] and built(source, out) == first
    assert {case["answer"] for case in built(source, out, "--classes", "a", "c")[1]} == {"a", "c"}
    data = (tmp_path / "here").rename(tmp_path / "there") / "out"
    train.train(small_config(models("shallow"), data, tmp_path / "run", val_data=str(data), max_steps=1))
    assert not (tmp_path / "run/skipped.jsonl").exists() and len(read_lines(tmp_path / "run/metrics.jsonl")) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--source missing --question Q", "no such file or folder"),
        ("--source photos", "--question"),
        ("--source photos --question Q --classes a z", "has the classes ['a', 'b']"),
        ("--source photos --question Q --classes a", "two training images with different answers"),
        ("--source photos/a --question Q", "a folder for each class"),
        ("--source photos --question Q --out photos/out", "would write into the source"),
        ("--source photos --question Q --out mine", "would be overwritten"),
        ("--source mine/train.jsonl --out mine", "would write into the source"),
        ("--source mine/train.jsonl", "it has no `answer`"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_class_folders(tmp_path / "photos", {"a": 3, "b": 3})
    (tmp_path / "mine").mkdir()
    mine = write_lines(tmp_path / "mine/train.jsonl", [{"image": "../photos/a/0.png", "question": "Q"}])
    with pytest.raises(SystemExit, match="2"):
        run_script(labelled, *flags.split())
    assert message in capsys.readouterr().err and list(tmp_path.rglob("train.jsonl")) == [mine]
    assert "responses" not in mine.read_text() and not (tmp_path / "photos/out").exists()


def test_a_source_one_level_too_high_is_told_so(tmp_path, capsys):
    source = write_class_folders(tmp_path / "archive", {"PetImages/cat": 3, "PetImages/dog": 3})
    with pytest.raises(SystemExit, match="2"):
        built(source, tmp_path / "out")
    assert "has the classes ['PetImages']" in capsys.readouterr().err


def test_neither_builder_replaces_the_others_files(tmp_path, capsys):
    source = write_lines(tmp_path / "rows.jsonl", write_rows(tmp_path, [("Q", i % 2) for i in range(8)]))
    built(source, tmp_path / "labelled")
    generated = shutil.copytree(ROOT / "tests/stored/built-1", tmp_path / "generated")
    for script, out in [(ppjd, tmp_path / "labelled"), (labelled, generated)]:
        with pytest.raises(SystemExit, match="2"):
            run_script(script, "--source", source, "--out", out)
        assert "would be overwritten" in capsys.readouterr().err


def test_a_build_in_the_first_format_is_still_read_and_can_be_rebuilt(tmp_path):
    stored = shutil.copytree(ROOT / "tests/stored/labelled-1", tmp_path / "stored")
    cases, skipped = read_cases(str(stored / "built"), "train")
    assert not skipped and sorted(case.answer for case in cases) == ["blue", "red"]
    assert all(case.responses[0].endswith(case.images[0].parent.name) and case.ranking == "ABC" for case in cases)
    assert len(built(stored / "photos", stored / "built", "--validation_share", 0)[1]) == 2
