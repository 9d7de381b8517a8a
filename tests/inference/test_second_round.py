"""A file of verdicts, read as data: for evaluation, for training, and as a student's targets."""

import base64
import csv
import json
import shutil
from contextlib import nullcontext
from dataclasses import replace

import pytest
from scripted import serving, verdict
from support import ROOT, evaluated, noise, read_lines, run_script, small_config, write_lines

import sample
import train
from pj import UserError
from pj.data.rows import read_cases
from pj.data.verdict_format import ANSWER_TAGS, VerdictFormat
from pj.images import digest
from pj.runtime.errors import UnusableRow
from pj.training.distillation import distilled, require_fair_completions

GOOD = "- good"  # a spreadsheet would take it for a formula
LAYOUTS = {
    "ours": (lambda i, image: {"question": i, "responses": ["bad", GOOD], "ranking": "BA", "images": [image]}, []),
    "chosen": (lambda i, image: {"prompt": i, "chosen": GOOD, "rejected": "bad", "image": image}, []),
    "named": (
        lambda i, image: {"text": i, "x": "bad", "y": GOOD, "Winner": "y", "pic": image},
        ["--columns", "question=text", "responses=x,y", "ranking=winner", "images=pic"],
    ),
    "numbered": (
        lambda i, image: {"Question": i, "Response 1": GOOD, "Response 2": "bad", "Ranking": "A", "Image": image},
        [],
    ),
}


def teacher(asked):
    """It is wrong on questions 0 and 1."""
    likes = "bad" if asked.question in ("Q0", "Q1") else GOOD
    return verdict(*(9 if text == likes else 2 for text in asked.responses))


def write_data(folder, layout, suffix=".jsonl", is_embedded=False):
    (folder / "in").mkdir()
    rows = []
    for i in range(8):
        noise(32, 32, i).save(image := folder / f"in/{i}.png")
        cell = f"data:image/png;base64,{base64.b64encode(image.read_bytes()).decode()}" if is_embedded else image.name
        rows.append(LAYOUTS[layout][0](f"Q{i}", cell))
    if suffix == ".jsonl":
        return write_lines(folder / "in/cases.jsonl", rows)
    with open(folder / "in/cases.csv", "w") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    return folder / "in/cases.csv"


def judged(data, out, *flags, script=teacher):
    with serving(script) as (endpoint, _):
        run_script(sample, "--ckpt", "teacher", "--endpoint", endpoint, "--data", data, "--out", out, *flags)
    return out


def essentials(path, columns=None):
    cases, skipped = read_cases(str(path), "train", columns=columns)
    assert not skipped
    return [(case.question, case.responses, case.ranking, case.rating, [*map(digest, case.images)]) for case in cases]


@pytest.mark.parametrize("out", ["out.jsonl", "out.csv"])
@pytest.mark.parametrize(
    ("layout", "suffix", "is_embedded"),
    [
        *(("ours", ".jsonl", False), ("ours", ".csv", False), ("chosen", ".jsonl", True), ("chosen", ".csv", False)),
        *(("named", ".jsonl", True), ("named", ".csv", False), ("numbered", ".csv", False)),
    ],
)
def test_verdicts_give_back_their_cases_and_targets_that_fit(layout, suffix, is_embedded, out, tmp_path, capsys):
    data, flags = write_data(tmp_path, layout, suffix, is_embedded), LAYOUTS[layout][1]
    first = judged(data, tmp_path / "first" / out, *flags)
    second = judged(first, tmp_path / "second/deeper" / out, "--orders", 2)
    for path in (first, second):
        assert essentials(path) == essentials(data, flags[1:])
        cases = read_cases(str(path), "train")[0]
        for case in cases[:2]:
            with pytest.raises(UnusableRow, match="disagrees with its label"):
                distilled(case, ANSWER_TAGS)
        for target in (distilled(case, ANSWER_TAGS) for case in cases[2:]):
            assert "<think>" + target.completion == verdict(*(9 if text == GOOD else 2 for text in target.responses))
    assert "warning" not in capsys.readouterr().err


def test_a_judge_is_not_measured_against_its_own_verdicts(tmp_path):
    verdicts = judged(write_data(tmp_path, "ours"), tmp_path / "verdicts.jsonl")
    with serving(teacher) as (endpoint, _):
        flags = ["--ckpt", "teacher", "--endpoint", endpoint, "--bench", "preference", "--data", verdicts]
        assert evaluated(tmp_path, *flags)["metrics"]["preference/accuracy"] == 6 / 8


def test_a_tables_header_may_have_been_capitalized(tmp_path):
    verdicts = judged(write_data(tmp_path, "ours"), tmp_path / "verdicts.csv")
    before = essentials(verdicts)
    header, _, rest = verdicts.read_text().partition("\n")
    verdicts.write_text(f"{header.title()}\n{rest}")
    assert essentials(verdicts) == before


def test_a_label_that_is_mended_in_the_file_wins(tmp_path):
    verdicts = judged(write_data(tmp_path, "ours"), tmp_path / "verdicts.jsonl")
    write_lines(verdicts, [line | {"row_ranking": "AB"} for line in read_lines(verdicts)])
    assert {ranking for _, _, ranking, *_ in essentials(verdicts)} == {"AB"}
    assert essentials(verdicts, "ranking=row_ranking") == essentials(verdicts)


@pytest.mark.parametrize("dropped", [["text"], ["winner", "id", "shown"], ["scores"]])
def test_the_rows_label_wins_without_some_of_the_verdicts_fields(dropped, tmp_path):
    verdicts = judged(write_data(tmp_path, "ours"), tmp_path / "in/verdicts.jsonl")
    write_lines(verdicts, [{k: v for k, v in line.items() if k not in dropped} for line in read_lines(verdicts)])
    assert {ranking for _, _, ranking, *_ in essentials(verdicts)} == {"BA"}


def test_a_label_goes_into_row_ranking_and_an_edited_verdict_is_skipped(tmp_path, capsys):
    row = {"question": "Q", "responses": ["bad", GOOD], "votes": "3-2"}
    verdicts = judged(write_lines(tmp_path / "rows.jsonl", [row] * 4), tmp_path / "out.jsonl")
    edits = [{"row_ranking": "AB", "ranking": " ba "}, {"ranking": "AB"}, {"winner": "A"}, {"scores": [9, 2]}]
    write_lines(verdicts, [line | edit for line, edit in zip(read_lines(verdicts), edits, strict=True)])
    [case], skipped = read_cases(str(verdicts), "train")
    assert case.ranking == "AB" and "a model's" not in capsys.readouterr().err
    assert len(skipped) == 3 and all("put a label in `row_ranking`" in row.reason for row in skipped)


@pytest.mark.parametrize("version", [1, 2])
def test_a_correction_in_a_stored_file_of_verdicts_is_its_label(version, tmp_path, capsys):
    line = read_lines(ROOT / f"tests/stored/verdicts-{version}/verdicts.jsonl")[0]
    line["responses"] = [line.pop("chosen"), line.pop("rejected")]
    lines = [line | {"ranking": "AB"}, line | {"winner": "A"}, line | {"winner": "A", "row_ranking": "tie"}]
    cases, _ = read_cases(str(write_lines(tmp_path / "edited.jsonl", lines)), "train")
    assert [case.ranking for case in cases] == ["AB", "AB", "C"] and "a model's" not in capsys.readouterr().err


def test_an_earlier_judges_figures_are_renamed_and_its_labels_are_noted(tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", [{"question": "Q", "responses": ["bad", GOOD]}])
    [line] = read_lines(judged(judged(data, tmp_path / "one.jsonl", "--orders", 2), tmp_path / "two.jsonl"))
    assert line["row_agreement"] == 1 and not line.keys() & {"agreement", "votes"}
    with serving(teacher) as (endpoint, _):
        notes = evaluated(tmp_path, "--ckpt", "j", "--endpoint", endpoint, "--data", tmp_path / "two.jsonl")["notes"]
    assert any("labels are a model's verdicts" in note for note in notes)


def test_without_a_label_the_verdict_is_one_and_that_is_said(tmp_path, capsys):
    rows = [{"question": "Q", "responses": responses} for responses in (["bad", GOOD], ["bad", "bad"], [GOOD], ["?"])]
    verdicts = judged(
        write_lines(tmp_path / "cases.jsonl", rows),
        tmp_path / "verdicts.jsonl",
        script=lambda asked: "Pass." if "?" in asked.responses else teacher(asked),
    )
    assert [row[2:4] for row in essentials(verdicts)] == [("BA", None), ("C", None), ("", 9), ("", None)]
    assert "3 rows have no label of their own, so their labels are a model's" in capsys.readouterr().err


def test_an_embedded_image_that_was_not_kept_is_missed_aloud(tmp_path, capsys):
    with serving(teacher) as (endpoint, _):
        run_script(
            sample, "--ckpt", "j", "--endpoint", endpoint, "--data", write_data(tmp_path, "chosen", ".jsonl", True)
        )
    (tmp_path / "piped.jsonl").write_text(capsys.readouterr().out + json.dumps({"question": "Q", "responses": ["a"]}))
    cases, skipped = read_cases(str(tmp_path / "piped.jsonl"), "train")
    assert len(cases) == 1 and all("only with --out" in row.reason for row in skipped)


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("name", ["verdicts.jsonl", "verdicts.csv", "averaged.jsonl"])
def test_stored_verdicts_give_targets_in_the_order_that_their_judge_saw(version, name, capsys):
    """Of chosen and rejected texts, judged by `teacher`."""
    cases = read_cases(str(ROOT / f"tests/stored/verdicts-{version}" / name), "train")[0]
    assert [(case.responses, case.ranking) for case in cases] == [((GOOD, "bad"), "AB")] * 8
    assert ("If they had embedded ones" in capsys.readouterr().err) == (version == 1)
    targets = [distilled(case, ANSWER_TAGS) for case in cases[2:]]
    assert {(target.responses[0], ANSWER_TAGS.parse(target.completion, 2)[0]) for target in targets} == {
        (GOOD, 9),
        ("bad", 2),
    }


@pytest.mark.parametrize(
    ("text", "thinking", "completion"),
    [
        ("<think>\nHm.</think>\n<answer>4</answer>", True, "Hm.</think>\n<answer>4</answer>"),
        ("Hm.</think>\n<answer>4</answer>", False, "<answer>4</answer>"),
        ("Fine. <answer>4</answer>", True, "</think>Fine. <answer>4</answer>"),
        ("◁think▷Hm.◁/think▷<answer>5</answer>", True, "Hm.</think><answer>5</answer>"),
    ],
)
def test_a_teachers_thinking_is_fitted_to_the_students(text, thinking, completion, tmp_path):
    data = write_lines(tmp_path / "rated.jsonl", [{"question": "Q", "response": "a", "rating": n} for n in (4, 7)])
    near, far = read_cases(str(judged(data, tmp_path / "out.jsonl", script=lambda asked: text)), "train")[0]
    assert distilled(near, VerdictFormat(thinking=thinking)).completion == completion
    with pytest.raises(UnusableRow, match="disagrees"):
        distilled(far, ANSWER_TAGS)
    with pytest.raises(UnusableRow, match="not in this run's verdict format"):
        distilled(near, VerdictFormat({"score": r"Score: (\d)"}))


def test_sft_counts_the_verdicts_that_it_leaves_out(models, tmp_path, capsys):
    data = write_data(tmp_path, "chosen")
    verdicts = judged(data, tmp_path / "out/verdicts.jsonl")
    moved = shutil.copytree(tmp_path, tmp_path / "moved")
    shutil.rmtree(data.parent)
    config = small_config(models("shallow"), moved / "in/cases.jsonl", tmp_path / "run", max_steps=0, sft_steps=1)
    train.train(replace(config, sft_data=str(moved / "out" / verdicts.name)))
    assert "2 verdicts disagree with their labels" in capsys.readouterr().out
    assert [row["where"][-6:] for row in read_lines(tmp_path / "run/skipped.jsonl")] == ["line 1", "line 2"]


@pytest.mark.parametrize("flags", [[], ["--no-shuffle"]])
def test_targets_whose_best_response_always_stands_first_are_refused(flags, tmp_path):
    rows = [{"question": i, "responses": [GOOD, "bad"], "ranking": "AB"} for i in range(40)]
    verdicts = judged(write_lines(tmp_path / "cases.jsonl", rows), tmp_path / "verdicts.jsonl", *flags)
    with pytest.raises(UserError, match="same position") if flags else nullcontext():
        require_fair_completions(
            [distilled(case, ANSWER_TAGS) for case in read_cases(str(verdicts), "train")[0]], "them"
        )
