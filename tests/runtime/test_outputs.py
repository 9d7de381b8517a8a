"""No command replaces a file that a user has written or edited, and no stored value runs code."""

import json
import shutil

import pytest
from scripted import first, perfect, serving, write_patches
from support import run_script, write_class_folders, write_lines

import evaluate
import sample
from data import labelled
from pj.data.rows import read_cases


@pytest.fixture
def judge(tmp_path, capsys):
    """Runs a script against a served judge. Gives the number of calls, or the error."""
    data = write_patches(tmp_path)

    def run(script, *flags, judge=perfect):
        with serving(judge) as (endpoint, asked):
            try:
                run_script(script, "--ckpt", "j", "--endpoint", endpoint, "--data", data, *flags)
            except SystemExit as stop:
                assert stop.code == 2
                return capsys.readouterr().err
        return len(asked)

    return run


@pytest.mark.parametrize("name", ["v.csv", "v.jsonl"])
def test_verdicts_are_replaced_until_they_are_edited(name, judge, tmp_path):
    out = tmp_path / name
    out.touch()  # as mktemp leaves it
    assert judge(sample, "--out", out) == 6
    shutil.rmtree(f"{out}.replies")
    assert judge(sample, "--out", out, judge=first) == 6
    out.write_bytes(corrected := out.read_bytes().replace(b"ABC", b"BAC", 1))
    assert "would be overwritten" in judge(sample, "--out", out) and out.read_bytes() == corrected


@pytest.mark.parametrize(
    ("script", "flags", "name"),
    [(sample, ["--out", "v.csv"], "v.csv"), (evaluate, ["--out", ".", "--bench", "preference"], "judgments.jsonl")],
)
def test_an_edit_while_the_judge_runs_is_kept(script, flags, name, judge, tmp_path, monkeypatch):
    def editing(asked):
        (tmp_path / name).write_text("mine")
        return perfect(asked)

    monkeypatch.chdir(tmp_path)
    judge(script, *flags)
    assert "would be overwritten" in judge(script, *flags, judge=editing) and (tmp_path / name).read_text() == "mine"


def test_verdicts_without_a_record_are_kept_if_they_differ(judge, tmp_path):
    out, record = tmp_path / "v.csv", tmp_path / ".v.csv.sha256"
    judge(sample, "--out", out)
    record.unlink()
    assert judge(sample, "--out", out) == 6 and not list(tmp_path.glob("*.old"))
    record.unlink()
    out.write_bytes(corrected := out.read_bytes().replace(b"ABC", b"BAC", 1))
    assert judge(sample, "--out", out) == 6
    assert [path.read_bytes() for path in tmp_path.glob("v.csv.*.old")] == [corrected] != [out.read_bytes()]


def test_built_rows_are_safe_from_sample_and_corrected_ones_from_the_builder(judge, tmp_path, capsys):
    photos, rows = write_class_folders(tmp_path / "photos", {"cat": 4, "dog": 4}), tmp_path / "ds/train.jsonl"
    build = [labelled, "--source", photos, "--out", rows.parent, "--question", "Which?"]
    for _ in range(2):
        run_script(*build)
    built = rows.read_text()
    assert "would be overwritten" in judge(sample, "--out", rows, "--data", rows.parent) and rows.read_text() == built
    rows.write_text(corrected := built.replace("ABC", "BAC", 1))
    with pytest.raises(SystemExit, match="2"):
        run_script(*build)
    assert "would be overwritten" in capsys.readouterr().err and rows.read_text() == corrected
    (rows.parent / ".train.jsonl.sha256").unlink()
    for _ in range(2):
        run_script(*build)
    assert [path.read_text() for path in rows.parent.glob("*.old")] == [corrected] and rows.read_text() == built
    assert len(read_cases(str(rows.parent), "train")[0]) == built.count("\n")


@pytest.mark.parametrize("name", ["results.json", "report.html", "judgments.jsonl"])
def test_evaluate_keeps_a_users_file_of_the_same_name(name, judge, tmp_path):
    (tmp_path / name).write_text('{"mine": 1}')
    assert "would be overwritten" in judge(evaluate, "--bench", "preference", "--out", tmp_path)
    assert (tmp_path / name).read_text() == '{"mine": 1}'


def test_evaluate_replaces_its_own_results_with_or_without_records(judge, tmp_path):
    flags = ["--bench", "preference", "--out", tmp_path / "out"]
    assert judge(evaluate, *flags) == judge(evaluate, *flags) == 12
    for record in list(tmp_path.glob("out/.*.sha256")):
        record.unlink()
    assert judge(evaluate, *flags) == 12


STORED = ["x=1.py ", "\tx=1.py", "x=1.py", ["x=1.py"], "question=q.py ", "plain.py", {"x=1.py": 1}, [["x=1.py"]], 7]


@pytest.fixture
def traps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("x=1.py", "question=q.py", "plain.py"):
        (tmp_path / name).write_text("open('ran', 'w').close()\ndef columns(row): return row")
    yield
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("stored", STORED, ids=repr)
def test_a_verdicts_columns_are_never_run(stored, traps, tmp_path):
    row = {"question": "Q", "q.py": "Q", "responses": ["a", "b"], "scores": [9, 1], "ranking": "AB", "winner": "A"}
    path = write_lines(tmp_path / "v.jsonl", [row | {"shown": {"order": [0, 1], "columns": stored}}])
    assert [case.ranking for case in read_cases(str(path), "train")[0]] == ["AB"]


@pytest.mark.parametrize("stored", [value for value in STORED if value != "question=q.py "], ids=repr)
def test_a_runs_columns_are_never_run(stored, traps, models, tmp_path, capsys):
    shutil.copytree(models("shallow"), tmp_path / "run/final")
    config = {"format": 1, "columns": stored, "val_data": str(write_patches(tmp_path)), "working_dir": str(tmp_path)}
    (tmp_path / "run/config.json").write_text(json.dumps(config | {"benchmarks": ["preference"]}))
    write_lines(tmp_path / "run/metrics.jsonl", [])
    with pytest.raises(SystemExit, match="2"):
        run_script(evaluate, "--ckpt", "run")
    assert "--columns FILE.py" in capsys.readouterr().err
