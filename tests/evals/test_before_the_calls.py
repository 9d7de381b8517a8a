"""evaluate.py says what it will spend, and stops early on a judge whose format it can't read."""

import json
import re

import pytest
from scripted import perfect, serving, verdict, write_patches
from support import evaluated, read_lines, write_lines


def many_pairs(folder):
    rows = [{"question": f"Q{i}", "responses": ["right", "wrong"], "ranking": "AB"} for i in range(60)]
    return write_lines(folder / "pairs.jsonl", rows)


@pytest.mark.parametrize("bench", ["perception", "preference", "audit"])
def test_the_number_of_calls_comes_before_the_first(bench, tmp_path, capsys):
    before = []

    def judge(asked):
        before.append(capsys.readouterr().err)
        return perfect(asked)

    flags = ["--bench", bench, "--data", write_patches(tmp_path), "--seeds", 0, 1, "--limit", 5, "--concurrency", 1]
    with serving(judge) as (endpoint, asked):
        evaluated(tmp_path, "--ckpt", "a", "b", "--endpoint", endpoint, *flags)
    assert re.search(r"at most (\d+) calls", before[0])[1] == str(len(asked))


def test_a_judge_whose_first_verdicts_all_fail_to_parse_is_not_asked_again(tmp_path, capsys):
    with serving(lambda asked: "I prefer the first.") as (endpoint, asked), pytest.raises(SystemExit, match="2"):
        evaluated(
            tmp_path, "--ckpt", "j", "--endpoint", endpoint, "--bench", "preference", "--data", many_pairs(tmp_path)
        )
    assert len(asked) == 20 and "'I prefer the first.'" in capsys.readouterr().err
    assert not (tmp_path / "out/results.json").exists()


def test_a_local_one_too(models, tmp_path):
    flags = ["--bench", "preference", "--data", many_pairs(tmp_path), "--max_response_tokens", 2]
    with pytest.raises(SystemExit, match="2"):
        evaluated(tmp_path, "--ckpt", models("shallow"), *flags)
    assert sum(len(read_lines(path)) for path in tmp_path.glob("out/replies/*")) == 20


def test_the_other_judges_keep_their_results(tmp_path):
    flags = ["--ckpt", "mute", "sound", "--bench", "preference", "--data", many_pairs(tmp_path)]
    with serving(lambda asked: "No." if asked.body["model"] == "mute" else verdict(9, 1)) as (endpoint, asked):
        with pytest.raises(SystemExit, match="2"):
            evaluated(tmp_path, *flags, "--endpoint", endpoint, "--seeds", 0, 1, "--temperature", 0)
        results = json.loads((tmp_path / "out/results.json").read_text())
    assert list(results["judges"]) == ["sound"] and "mute" in str(results["skipped"])
    assert results["usage"]["sound"]["calls"] == 120 and len(asked) <= 140  # greedy seeds share their calls


def test_one_that_fails_only_on_the_files_first_half_is_asked_everything_once(tmp_path):
    def judge(asked):
        return (
            "No idea."
            if int(asked.question[1:]) < 30
            else verdict(*(9 if r == "right" else 1 for r in asked.responses))
        )

    with serving(judge) as (endpoint, asked):
        flags = ["--ckpt", "j", "--endpoint", endpoint, "--bench", "preference", "--data", many_pairs(tmp_path)]
        results = evaluated(tmp_path, *flags)
    assert len(asked) == results["usage"]["j"]["calls"] == 120
    assert results["metrics"]["preference/accuracy"] == results["metrics"]["preference/unparsed"] == 0.5
