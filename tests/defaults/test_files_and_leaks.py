"""Under default settings, stored values never run, nobody's results are overwritten, and nothing private leaves."""

import json
import re

import pytest
import scripted
from PIL import Image
from scripted import serving, write_patches
from support import noise, read_lines, run_script, small_config, write_lines

import evaluate
import sample
import train
from data import ppjd
from pj import Judge, UserError
from pj.data.rows import read_cases
from pj.runtime.storage import lock_folder

PAIR = {"question": "Which?", "responses": ["This.", "That."], "ranking": "AB"}


def test_the_columns_that_a_verdict_records_are_never_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "x=1.py").write_text("open('was run', 'w')")
    verdict = {"scores": [9, 1], "winner": "A", "shown": {"order": [0, 1], "columns": "x=1.py "}}
    assert len(read_cases(str(write_lines(tmp_path / "v.jsonl", [PAIR | verdict])), "judging")[0]) == 1
    assert not (tmp_path / "was run").exists()


def test_a_second_sample_on_one_out_stops(tmp_path, capsys):
    out = tmp_path / "v.jsonl"
    with serving(scripted.perfect) as (endpoint, log), lock_folder(tmp_path / "v.jsonl.replies"):
        with pytest.raises(SystemExit, match="2"):
            run_script(sample, "--ckpt", "j", "--endpoint", endpoint, "--data", write_patches(tmp_path), "--out", out)
        assert "in use by another run" in capsys.readouterr().err and not log and not out.exists()


def test_two_judges_of_one_name_keep_their_own_results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = write_patches(tmp_path)
    with serving(scripted.perfect) as (endpoint, _):
        for name in ("r/g", "exp2/g", "r/g", "exp2/g"):
            run_script(evaluate, "--ckpt", name, "--endpoint", endpoint, "--bench", "preference", "--data", data)
    judges = {
        path.parent.name: json.loads(path.read_text())["ckpt"] for path in tmp_path.glob("results/*/results.json")
    }
    assert judges == {"g": "r/g", "g-2": "exp2/g"}


def test_a_photos_position_is_not_sent(tmp_path):
    exif = Image.Exif()
    exif.get_ifd(0x8825)[2] = (48.0, 51.0, 24.0)  # its GPS latitude
    noise(40, 40).save(tmp_path / "home.jpg", exif=exif)
    assert Image.open(tmp_path / "home.jpg").getexif().get_ifd(0x8825)
    with serving(scripted.first) as (endpoint, log):
        Judge("j", endpoint=endpoint).score("Where?", "Here.", tmp_path / "home.jpg")
    assert not log[0].images[0].getexif()


@pytest.mark.parametrize(
    "path", ["../../../../home.png", "{root}/home.png", "file://{root}/home.png", "..\\..\\..\\..\\home.png"]
)
def test_a_downloaded_sets_images_stay_inside_it(path, tmp_path):
    snapshot = tmp_path / "hub/datasets--some--set/snapshots/abc"
    snapshot.mkdir(parents=True)
    for picture in (tmp_path / "home.png", snapshot.parent.parent / "blob.png"):
        noise(8, 8).save(picture)
    (snapshot / "own.png").symlink_to("../../blob.png")  # as the hub's cache has them
    write_lines(snapshot / "train.jsonl", [PAIR | {"image": name} for name in ("own.png", path.format(root=tmp_path))])
    cases, [skipped] = read_cases(str(snapshot), "train")
    assert [case.images[0].name for case in cases] == ["own.png"] and "outside the downloaded" in skipped.reason


def write_answers(folder):
    noise(40, 40).save(folder / "0.png")
    row = {"image": "0.png", "question": "How many?", "response": "I count them. Final answer: 2", "answer": "2"}
    return write_lines(folder / "answers.jsonl", [row | {"question": f"How many {i}?"} for i in range(6)])


def test_only_the_endpoint_gets_the_key(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-1234567890")
    with serving(scripted.generator) as (endpoint, log), serving(scripted.generator) as (other, others_log):
        flags = ["--model", "g", "--endpoint", endpoint, "--paraphrase_with", f"p@{other}", "--out", tmp_path / "out"]
        run_script(ppjd, "--source", write_answers(tmp_path), *flags)
    assert {asked.key for asked in log} == {"sk-1234567890"} and {asked.key for asked in others_log} == {"none"}


@pytest.mark.parametrize(
    ("flags", "excluded"),
    [
        ([], ["mllm-judge"]),
        (["judgebias"], ["judgebias", "mllm-judge"]),
        (["mllm-judge=x"], ["mllm-judge=x"]),
        (["none"], []),
    ],
)
def test_mmpr_is_built_without_the_benchmarks_images(flags, excluded, tmp_path, monkeypatch):
    (tmp_path / "meta.json").write_text("{}")
    monkeypatch.setattr("sys.argv", ["ppjd", "--source", str(tmp_path), *(["--exclude", *flags] if flags else [])])
    assert ppjd.parse_arguments().exclude == excluded


def test_an_export_holds_no_absolute_path_and_no_markup(models, tmp_path):
    rows = [PAIR | {"question": f"Which {i}?", "source": "<script>`|"} for i in range(6)]
    write_lines(tmp_path / "train.jsonl", rows[:4])
    sources = [str(write_lines(tmp_path / f"{i}.jsonl", [row])) for i, row in enumerate([rows[4], PAIR])]
    settings = {"val_data": sources, "lora_rank": 1, "sft_steps": 1, "sft_batch_size": 1, "max_steps": 1}
    train.train(small_config(models("shallow"), tmp_path / "train.jsonl", tmp_path / "run", **settings))
    exported = [path for name in ("final", "best", "warmup") for path in (tmp_path / "run" / name).rglob("*.*")]
    assert [path for path in exported if tmp_path.parent.name.encode() in path.read_bytes()] == []
    card = (tmp_path / "run/final/README.md").read_text()
    assert "&#60;script&#62;&#96;&#124;" in card and "<script>" not in card and re.search(r"source/1\.jsonl/", card)
    for export in ("final", "warmup"):  # each still finds its base
        assert Judge(tmp_path / "run" / export / "adapter", max_response_tokens=2).score("Q", "a").text
    assert read_lines(tmp_path / "run/metrics.jsonl")[-1]["step"] == 1


def test_an_adapter_with_other_trained_weights_is_refused(models, cases_file, tmp_path):
    train.train(small_config(models("shallow"), cases_file, tmp_path, lora_rank=1, max_steps=1))
    (tmp_path / "final/adapter/non_lora_state_dict.bin").write_bytes(b"weights")
    with pytest.raises(UserError, match=r"non_lora_state_dict\.bin"):
        Judge(tmp_path / "final/adapter")
