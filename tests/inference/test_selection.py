"""The judge in use: its verdicts as a table, the best of many responses, and a reward for TRL."""

import csv
import json
import random
import re
from collections import Counter

import forked
import pytest
import scripted
from layouts import message, write_layout, write_rows
from PIL import Image
from scripted import serving, verdict, write_patches
from support import ROOT, read_lines, run_script

import sample
from pj import Judge, UserError

RED, BLUE = (Image.new("RGB", (32, 32), colour) for colour in ("red", "blue"))


def by_number(asked):
    """Each response is its own worth, and the first gets 3 more."""
    return verdict(*(int(text[0]) + 3 * (place == 0) for place, text in enumerate(asked.responses)))


def test_verdicts_keep_their_rows_columns_and_a_tie_has_no_winner(tmp_path):
    rows = [
        {
            "ID": "007",
            "Question": "=1+1",
            "response_1": "2 a",
            "response_2": "5 b",
            "Ranking": "A",
            "ranking note": "-5",
        },
        {
            "ID": "8",
            "Question": 'é, "Q"\n',
            "response_1": "1 a",
            "response_2": "6 b",
            "Ranking": "B",
            "ranking note": "",
        },
    ]
    data = write_rows(tmp_path / "cases.csv", [row | {"text": "@mine"} for row in rows])
    with serving(by_number) as (endpoint, _):
        for name in ("out.jsonl", "out.csv"):
            run_script(
                sample, "--ckpt", "j", "--endpoint", endpoint, "--data", data, "--out", tmp_path / name, "--no-shuffle"
            )
    lines = read_lines(tmp_path / "out.jsonl")
    assert [(line["scores"], line["winner"], line["row_text"]) for line in lines] == [
        ([5, 5], None, "@mine"),
        ([4, 6], "B", "@mine"),
    ]
    assert all(row.items() <= line.items() for row, line in zip(rows, lines, strict=True))
    with open(tmp_path / "out.csv", encoding="utf-8-sig", newline="") as file:
        first, second = csv.DictReader(file)
    assert [first[key] for key in ("winner", "score_1", "Question", "row_text", "ranking note")] == [
        "",
        "5",
        "'=1+1",
        "'@mine",
        "-5",
    ]
    assert (second["winner"], second["Question"], second["text"]) == ("B", rows[1]["Question"], verdict(4, 6))


def test_a_chosen_response_is_not_always_shown_first_and_no_picture_is_copied(tmp_path):
    data = write_layout(tmp_path, "rlaif-v.parquet", lambda rows: [row | {"idx": i} for i, row in enumerate(rows * 10)])
    with serving(scripted.by_name) as (endpoint, _):
        for name in ("first", "perfect"):
            run_script(sample, "--ckpt", name, "--endpoint", endpoint, "--data", data, "--out", tmp_path / name)
    biased, perfect = (Counter(line["winner"] for line in read_lines(tmp_path / name)) for name in ("first", "perfect"))
    assert (
        15 < biased["A"] < 45 and perfect == {"A": 60} and read_lines(tmp_path / "first")[0]["image"]["bytes"] is None
    )


@pytest.mark.parametrize("count", [1, 2, 3, 4, 11, 40])
def test_best_finds_the_best_despite_a_liking_for_the_first(count):
    responses = [f"{random.randint(1, 5)} {i}" for i in range(count - 1)]
    responses.insert(place := random.randrange(count), "6")
    with serving(by_number) as (endpoint, log):
        assert Judge("j", endpoint=endpoint).best("Q", responses, RED, rubric="Be kind.") == place
    assert len(log) < 2 * count and all(asked.images and "Be kind." in asked.text for asked in log)


def test_best_does_not_depend_on_the_order_given_and_never_guesses():
    with serving(lambda asked: "Hm." if asked.question == "?" else scripted.first(asked)) as (endpoint, _):
        judge, orders = Judge("j", endpoint=endpoint), [random.sample("abcde", 5) for _ in range(5)]
        assert len({order[judge.best("Q", order)] for order in orders}) == 1
        with pytest.raises(UserError, match=r"can't be told.*It wrote 'Hm\.'"):
            judge.best("?", ["a", "b"])


def test_a_reward_judges_each_group_together_with_each_completion_in_each_position():
    texts, prompt = (
        ["1", "5", "2", "5", "7", "4", "4"],
        [message("user", "Hi"), message("assistant", "Yes?"), message("user", "Q")],
    )
    completions = [[{"role": "assistant", "content": text}] for text in texts]
    with serving(by_number) as (endpoint, log):
        rewards = Judge("j", endpoint=endpoint).reward(
            [prompt] * 7, completions, image=[RED] * 5 + [BLUE] * 2, state=None
        )
    assert rewards == [2, 6, 3, 6, 8, 7, 7]  # the bonus of 3 is shared by three positions; the last group is one text
    assert sorted(len(asked.responses) for asked in log) == [1, 3, 3, 3, 3] and all("User: Hi" in a.text for a in log)


def test_a_completion_with_no_verdict_gets_none_and_a_warning():
    logged = {}
    with serving(lambda asked: "Hm." if asked.question == "?" else by_number(asked)) as (endpoint, _):
        judge = Judge("j", endpoint=endpoint)
        with pytest.warns(UserWarning, match="2 of 4 completions get a reward of None.*'Hm.'"):
            rewards = judge.reward(["Q", "Q", "?", "?"], ["1", "2", "1", "2"], log_metric=logged.__setitem__)
        with pytest.raises(UserError, match="`photo` seems to hold a picture"):
            judge.reward(["Q"], ["1"], photo=[RED])
    assert rewards == [2.5, 3.5, None, None] and logged == {"judge/unscored": 0.5}


def test_a_group_that_is_spread_over_processes_is_judged_together(tmp_path):
    (tmp_path / "script.py").write_text("""
import sys
from pj import Judge
from pj.runtime import devices, ranks
with devices.process_group():
    rewards = Judge("j", endpoint=sys.argv[1]).reward(["Q", "Q"], [["1", "2"], ["5", "6"]][ranks.rank()])
    print(f"{ranks.rank()} {rewards}")  # in one piece, as both ranks write to one file
""")
    with serving(by_number) as (endpoint, log):
        output = forked.run(tmp_path / "script.py", endpoint, ranks=2)
    assert "0 [2.0, 3.0]" in output and "1 [6.0, 7.0]" in output and len(log) == 4


def test_the_manuals_example_trains_with_trl(models, tmp_path, monkeypatch):
    """It runs for two steps, with a small policy and a scripted judge."""
    pytest.importorskip("trl", reason="needs TRL: make setup-bench")
    [code] = re.findall(r"```python\n([^`]*GRPOTrainer[^`]*)```", (ROOT / "docs/reward.md").read_text())
    (folder := tmp_path / "data/shapes").mkdir(parents=True)
    rows = [row | {"images": [row.pop("image")]} for row in read_lines(write_patches(folder))]
    (folder / "train.jsonl").write_text("\n".join(map(json.dumps, rows * 2)))
    monkeypatch.chdir(tmp_path)
    with serving(lambda asked: verdict(*(1 + sum(map(ord, text)) % 10 for text in asked.responses))) as (endpoint, log):
        code = code.replace('Judge("runs/tiny_rating")', f'Judge("j", endpoint="{endpoint}")')
        code = re.sub(r"(max_steps=|logging_steps\": )\d+", r"\g<1>2", code)
        exec(code.replace("runs/tiny-start", str(models("shallow"))), names := {})
    [line] = [line for line in names["trainer"].state.log_history if "reward" in line]
    assert 1 < line["reward"] < 10 and line["grad_norm"] > 0 and line["judge/unscored"] == 0
    assert log and all(asked.colour[0] == asked.question[-1] for asked in log)


def test_a_completion_that_was_scored_in_some_positions_only_gets_no_reward():
    with (
        serving(lambda asked: verdict(9, 5) if asked.responses[0] == "a" else "Junk") as (endpoint, _),
        pytest.warns(match="reward of None"),
    ):
        assert Judge("j", endpoint=endpoint).reward(["Q"] * 2, ["a", "b"]) == [None, None]
